// Checks and times the compiled kernels. `run.sh` builds them, and README.md describes the jobs that this reads.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <sstream>
#include <vector>

#include "reference.cuh"
#include "repack.cuh"

#define CHECK(call)                                                                                  \
    if (const cudaError_t error = (call)) {                                                          \
        std::printf("line %d: %s\n", __LINE__, cudaGetErrorString(error));                           \
        std::exit(2);                                                                                \
    }

// For the relative L2 error of each row. Rounding scales, weights and activations to bf16 gives most rows 0.002 to 0.005.
constexpr float TOLERANCE = 0.012f;

struct Shape {
    int hidden, width, experts, top_k;
    bool has_bias;
    // How much experts differ in popularity: the deviation of a constant in each one's logits, where a token's own is 1.
    float skew = 0;
};

const std::map<std::string, Shape> SHAPES = {
    {"qwen3-30b", {2048, 768, 128, 8, false}},
    {"skewed", {2048, 768, 128, 8, false, 1}},
    {"gpt-oss", {2880, 2880, 32, 4, true}},
    // Small enough for the sanitisers, and no multiple of a panel, a header's steps or a warp.
    {"odd", {448, 320, 37, 3, true, 1}},
};

template <class Element> struct Buffer {
    Element* data;
    size_t count;

    explicit Buffer(size_t count) : count(count) {
        CHECK(cudaMalloc(&data, count * sizeof(Element)));
        fill_bytes(0);
    }
    explicit Buffer(const std::vector<Element>& from) : Buffer(from.size()) { CHECK(cudaMemcpy(data, from.data(), count * sizeof(Element), cudaMemcpyDefault)); }
    Buffer(const Buffer&) = delete;
    ~Buffer() { cudaFree(data); }

    void fill_bytes(int byte) const { CHECK(cudaMemsetAsync(data, byte, count * sizeof(Element))); }
    std::vector<Element> read() const {
        std::vector<Element> to(count);
        CHECK(cudaMemcpy(to.data(), data, count * sizeof(Element), cudaMemcpyDefault));
        return to;
    }
};

struct RandomValues : Buffer<uint16> {
    RandomValues(size_t count, uint32 seed, float deviation) : Buffer(count) { fill_random<<<1024, 256>>>(data, count, seed, deviation); }
};

// One projection of every expert: repacked, and dequantised for the reference.
struct Experts {
    int rows, inputs;
    Buffer<char> packed;
    Buffer<float> plain;
    RandomValues bias;

    template <class Weights, class File> Experts(const Weights*, File file, int count, int rows, int inputs)
        : rows(rows), inputs(inputs), packed((size_t)count * divide_up(rows, PANEL_ROWS) * Weights::offset_of(inputs / STEP)),
          plain((size_t)count * rows * inputs), bias(count * rows, file.seed + 5, 0.5f) {
        repack<Weights><<<dim3(inputs / STEP, divide_up(rows, PANEL_ROWS), count), PANEL_ROWS>>>(packed.data, file, rows);
        dequantize<<<dim3(inputs, count), 256>>>(plain.data, file, rows);
    }
};

struct Layer {
    Shape shape;
    Experts gate_up, down;
    RandomValues router;

    template <class Weights, class File> static Layer* make(Shape shape) {
        return new Layer{shape, Experts((Weights*)nullptr, File{10}, shape.experts, 2 * shape.width, shape.hidden),
                         Experts((Weights*)nullptr, File{20}, shape.experts, shape.hidden, shape.width), RandomValues(shape.experts * shape.hidden, 30, 0.02f)};
    }
};

const std::map<std::string, Layer* (*)(Shape)> FORMATS = {
    {"Mxfp4", Layer::make<Mxfp4, Mxfp4File>},
    {"Int4Group128", Layer::make<Int4Group128, IntegerFile<16, 128, false>>},
    {"Int4Group32", Layer::make<Int4Group32, IntegerFile<16, 32, false>>},
    {"Q4_0", Layer::make<Q4_0, IntegerFile<16, 32, true>>},
    {"Q4_K", Layer::make<Q4_K, Q4KFile>},
    {"Q8_0", Layer::make<Q8_0, IntegerFile<256, 32, true>>},
};

struct Routing {
    std::vector<int> starts, lengths, token_of_row;

    explicit Routing(const std::vector<std::vector<int>>& tokens_of_expert) {
        for (const auto& tokens : tokens_of_expert) {
            starts.push_back(token_of_row.size()), lengths.push_back(tokens.size());
            token_of_row.insert(token_of_row.end(), tokens.begin(), tokens.end());
        }
    }

    // The top-k of random logits.
    static Routing random(Shape shape, int tokens) {
        std::mt19937 generator(tokens);
        std::normal_distribution<float> normal;
        std::vector<float> popularity(shape.experts), logits(shape.experts);
        for (float& each : popularity) each = shape.skew * normal(generator);
        std::vector<int> experts(shape.experts);
        std::iota(experts.begin(), experts.end(), 0);
        std::vector<std::vector<int>> tokens_of_expert(shape.experts);
        for (int token = 0; token < tokens; ++token) {
            for (int expert : experts) logits[expert] = popularity[expert] + normal(generator);
            std::sort(experts.begin(), experts.end(), [&](int left, int right) { return logits[left] > logits[right]; });
            for (int rank = 0; rank < shape.top_k; ++rank) tokens_of_expert[experts[rank]].push_back(token);
        }
        return Routing(tokens_of_expert);
    }
};

// Tokens, and the reference's results for them. The second projection's are from the rounded results of the first.
struct Batch {
    int rows, active_experts;
    Buffer<int> starts, lengths, token_of_row;
    RandomValues x;
    Buffer<uint16> activations, rounded_activations, outputs;
    Buffer<float> expected_activations, expected_outputs;
    Buffer<Counters> counters{1};
    // In `apart`, the second projection reads the reference's activations.
    Problem problem, apart;

    Batch(const Layer& layer, int tokens, const Routing& routing, bool has_bias)
        : rows(routing.token_of_row.size()), active_experts(layer.shape.experts - std::count(routing.lengths.begin(), routing.lengths.end(), 0)),
          starts(routing.starts), lengths(routing.lengths), token_of_row(routing.token_of_row), x((size_t)tokens * layer.shape.hidden, 1, 1),
          activations((size_t)rows * layer.shape.width), rounded_activations(activations.count), outputs((size_t)rows * layer.shape.hidden),
          expected_activations(activations.count), expected_outputs(outputs.count) {
        auto projection = [&](const Experts& experts, uint16* out, const uint16* in) {
            return Projection{out, in, experts.packed.data, has_bias ? experts.bias.data : nullptr, experts.inputs, experts.rows};
        };
        problem = {{projection(layer.gate_up, activations.data, x.data), projection(layer.down, outputs.data, activations.data)},
                   starts.data, lengths.data, token_of_row.data, counters.data, layer.shape.experts};
        apart = problem, apart.projections[1].x = rounded_activations.data;
        auto grid = [&](const Experts& experts) { return dim3(divide_up(experts.rows, 256), problem.groups, 16); };
        project_plainly<<<grid(layer.gate_up), 128>>>(apart, true, layer.gate_up.plain.data, expected_activations.data);
        round_to_bf16<<<1024, 256>>>(rounded_activations.data, expected_activations.data, activations.count);
        project_plainly<<<grid(layer.down), 128>>>(apart, false, layer.down.plain.data, expected_outputs.data);
    }
};

using Work = std::function<void()>;
int failures = 0;

// Runs twice into NaN. Returns the worst row's error, or NaN if the two results differ.
float check(const Work& work, const Buffer<uint16>& actual, const Buffer<float>& expected, int rows) {
    Buffer<Comparison> results(2);
    for (int run = 0; run < 2; ++run) {
        actual.fill_bytes(0xff);
        work();
        compare<<<rows, 32>>>(actual.data, expected.data, actual.count / rows, results.data + run);
    }
    const auto both = results.read();
    float error;
    std::memcpy(&error, &both[0].worst_row, sizeof error);
    if (both[0].checksum != both[1].checksum) error = NAN;
    failures += !(error < TOLERANCE);
    return error;
}

__global__ void rest(int64 cycles) {
    for (const int64 start = clock64(); clock64() - start < cycles;) {}
}

int setting(const char* name, int usual) { return std::getenv(name) ? std::atoi(std::getenv(name)) : usual; }

// As `moekit bench` times: the device rests while the host queues the work, and L2 is flushed.
float median_microseconds(const Work& work) {
    static const Buffer<char> flush(256 << 20);
    std::vector<float> times(setting("RUNS", 15));
    if (times.empty()) return NAN;
    cudaEvent_t begin, end;
    CHECK(cudaEventCreate(&begin));
    CHECK(cudaEventCreate(&end));
    for (float& time : times) {
        rest<<<1, 1>>>(2000ll * setting("REST_MICROSECONDS", 4000));
        flush.fill_bytes(0);
        CHECK(cudaEventRecord(begin));
        work();
        CHECK(cudaEventRecord(end));
        CHECK(cudaEventSynchronize(end));
        CHECK(cudaEventElapsedTime(&time, begin, end));
    }
    cudaEventDestroy(begin), cudaEventDestroy(end);
    std::sort(times.begin(), times.end());
    return 1000 * times[times.size() / 2];
}

// A cubin that run.sh compiled, named by its source and its definitions.
struct Module {
    cudaLibrary_t library;

    explicit Module(const std::string& name) { CHECK(cudaLibraryLoadFromFile(&library, (name + ".cubin").c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0)); }
    ~Module() { cudaLibraryUnload(library); }

    // Every launch may overlap the end of the one before it.
    template <class Argument> std::function<void(Argument)> kernel(const char* name, dim3 grid, int threads, int shared_bytes = 0) const {
        cudaKernel_t kernel;
        CHECK(cudaLibraryGetKernel(&kernel, library, name));
        CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
        return [=](Argument argument) {
            cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
            overlap.val.programmaticStreamSerializationAllowed = 1;
            const cudaLaunchConfig_t configuration = {grid, dim3(threads), (size_t)shared_bytes, nullptr, &overlap, 1};
            void* arguments[] = {&argument};
            CHECK(cudaLaunchKernelExC(&configuration, kernel, arguments));
        };
    }

    std::function<void(Problem)> matmul() const {
        void* address;
        LaunchShape shape;
        int multiprocessors;
        CHECK(cudaLibraryGetGlobal(&address, nullptr, library, "launch_shape"));
        CHECK(cudaMemcpy(&shape, address, sizeof shape, cudaMemcpyDefault));
        CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
        return kernel<Problem>("matmul", multiprocessors * shape.blocks_per_multiprocessor, shape.threads, shape.shared_bytes);
    }
};

void time_projections(const Layer& layer, const Batch& batch, const std::string& definitions) {
    const Module modules[] = {Module("matmul,PROJECTIONS=FIRST," + definitions), Module("matmul,PROJECTIONS=SECOND," + definitions), Module("matmul,PROJECTIONS=BOTH," + definitions)};
    const auto first = modules[0].matmul(), second = modules[1].matmul(), both = modules[2].matmul();
    const Work works[] = {[&] { first(batch.problem); }, [&] { second(batch.apart); }, [&] { first(batch.problem), second(batch.problem); }, [&] { both(batch.problem); }};

    auto check_whole = [&](const Work& work) { return check([&] { batch.activations.fill_bytes(0xff), work(); }, batch.outputs, batch.expected_outputs, batch.rows); };
    const float errors[] = {check(works[0], batch.activations, batch.expected_activations, batch.rows), check(works[1], batch.outputs, batch.expected_outputs, batch.rows),
                            check_whole(works[2]), check_whole(works[3])};
    float times[4];
    std::transform(works, works + 4, times, median_microseconds);
    const double bytes = (double)(layer.gate_up.packed.count + layer.down.packed.count) * batch.active_experts / layer.shape.experts, best = std::min(times[2], times[3]);
    std::printf("%3d experts first %6.1f second %6.1f chained %6.1f fused %6.1f us %4.0f GB/s %3.0f TFLOP/s errors %.4f %.4f %.4f %.4f", batch.active_experts, times[0], times[1],
                times[2], times[3], bytes / best / 1e3, 6.0 * batch.rows * layer.shape.hidden * layer.shape.width / best / 1e6, errors[0], errors[1], errors[2], errors[3]);
}

void time_one_token(const Layer& layer, const std::string& definitions) {
    const Shape shape = layer.shape;
    auto value_of = [](uint16 bits) { return __bfloat162float(__ushort_as_bfloat16(bits)); };
    const auto x = RandomValues(shape.hidden, 1, 1).read(), router_weights = layer.router.read();
    std::vector<double> logits(shape.experts);
    for (size_t index = 0; index < router_weights.size(); ++index) logits[index / shape.hidden] += value_of(router_weights[index]) * value_of(x[index % shape.hidden]);
    std::vector<std::vector<int>> tokens_of_expert(shape.experts);
    std::vector<double> powers;
    for (int expert = 0; expert < shape.experts; ++expert) {
        if (std::count_if(logits.begin(), logits.end(), [&](double other) { return other > logits[expert]; }) >= shape.top_k) continue;
        tokens_of_expert[expert] = {0}, powers.push_back(std::exp(logits[expert]));
    }
    const Batch batch(layer, 1, Routing(tokens_of_expert), false);
    const auto rows = batch.expected_outputs.read();
    const double total = std::accumulate(powers.begin(), powers.end(), 0.0);
    std::vector<float> combined(shape.hidden);
    for (size_t index = 0; index < rows.size(); ++index) combined[index % shape.hidden] += rows[index] * powers[index / shape.hidden] / total;

    auto warps = [&](const std::string& name) { return std::atoi(definitions.c_str() + definitions.find(name) + name.size()); };
    const Module module("one_token," + definitions);
    const auto router = module.kernel<OneToken>("router", shape.experts, 256);
    const auto first = module.kernel<OneToken>("first_projection", dim3(shape.width / 16, shape.top_k), 32 * warps("FIRST_WARPS="));
    const auto second = module.kernel<OneToken>("second_projection", shape.hidden / 16, 32 * warps("SECOND_WARPS="));
    const Buffer<uint16> out(shape.hidden);
    const Buffer<float> scratch(shape.experts);
    const OneToken problem = {out.data, batch.x.data, layer.router.data, layer.gate_up.packed.data, layer.down.packed.data, scratch.data, batch.activations.data, shape.hidden, shape.width};
    const Work work = [&] { router(problem), first(problem), second(problem); };
    const float error = check([&] { scratch.fill_bytes(0xff), batch.activations.fill_bytes(0xff), work(); }, out, Buffer<float>(combined), 1);
    std::printf("router %4.1f with first %4.1f whole layer %4.1f us error %.4f", median_microseconds([&] { router(problem); }),
                median_microseconds([&] { router(problem), first(problem); }), median_microseconds(work), error);
}

int main() {
    std::unique_ptr<Layer> layer;
    std::map<int, Batch> batches;
    std::string current;
    std::printf("an empty kernel takes %.1f us\n", median_microseconds([] { rest<<<1, 1>>>(0); }));
    for (std::string source, shape, format, counts, options; std::cin >> source >> shape >> format >> counts >> options;) {
        if (current != shape + format) batches.clear(), layer.reset(), layer.reset(FORMATS.at(format)(SHAPES.at(shape))), current = shape + format;
        std::istringstream list(counts);
        for (std::string count; std::getline(list, count, ',');) {
            const int tokens = std::stoi(count), failures_before = failures;
            const std::string definitions = "FORMAT=" + format + "," + options;
            std::printf("%-9s %-12s %5d ", shape.c_str(), format.c_str(), tokens);
            if (source == "one_token") time_one_token(*layer, definitions);
            else time_projections(*layer, batches.try_emplace(tokens, *layer, tokens, Routing::random(layer->shape, tokens), layer->shape.has_bias).first->second, definitions);
            std::printf(" %s%s\n", options.c_str(), failures > failures_before ? " WRONG" : "");
            std::fflush(stdout);
        }
    }
    return failures > 0;
}
