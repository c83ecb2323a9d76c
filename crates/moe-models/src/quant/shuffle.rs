//! Moving the bytes and the nibbles of a matrix on the host.

/// `elements`, in rows of `columns`, with rows and columns swapped.
pub(super) fn transpose<T: Copy>(elements: &[T], columns: usize) -> Vec<T> {
    /// So many rows are read at once, to stay in the cache.
    const STRIP: usize = 32;
    let (rows, mut transposed) = (elements.len() / columns, elements.to_vec());
    for (number, strip) in elements.chunks(STRIP * columns).enumerate() {
        for (column, out) in transposed.chunks_mut(rows).enumerate() {
            for (out, row) in out[number * STRIP..].iter_mut().zip(strip.chunks(columns)) {
                *out = row[column];
            }
        }
    }
    transposed
}

/// The rows of `bytes` in another order: row `i` of the result is row `sources[i]`.
pub(crate) fn gather_rows(bytes: &[u8], sources: &[usize]) -> Vec<u8> {
    let rows: Vec<_> = bytes.chunks(bytes.len() / sources.len()).collect();
    sources.iter().map(|&source| rows[source]).collect::<Vec<_>>().concat()
}

/// A byte for each code of 4 or 8 `bits`. Low nibbles come first.
pub(super) fn unpack(bytes: &[u8], bits: usize) -> Vec<u8> {
    if bits == 8 { bytes.to_vec() } else { bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).collect() }
}

/// The inverse of [`unpack`].
pub(super) fn pack(codes: Vec<u8>, bits: usize) -> Vec<u8> {
    if bits == 8 { codes } else { codes.as_chunks().0.iter().map(|[low, high]| low | high << 4).collect() }
}
