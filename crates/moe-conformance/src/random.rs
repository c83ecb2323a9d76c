//! Seeded data, the same on every machine.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

pub(crate) struct Random(Xoshiro256PlusPlus);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    /// Near enough to a standard normal, from one draw: the sum of four uniforms. It stays within 3.5.
    pub fn normal(&mut self) -> f32 {
        let bits = self.0.next_u64();
        let sum: u64 = [0, 16, 32, 48].iter().map(|shift| bits >> shift & 0xffff).sum();
        (sum as f32 - 131_070.0) * (3f32.sqrt() / 65_536.0)
    }

    pub fn fill(&mut self, bytes: &mut [u8]) {
        self.0.fill_bytes(bytes);
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.0.next_u64() % bound as u64) as usize
    }

    /// From 0 up to 1.
    pub fn uniform(&mut self) -> f32 {
        (self.0.next_u64() >> 40) as f32 / (1 << 24) as f32
    }

    /// The numbers below `count`, shuffled.
    #[cfg(feature = "suite")]
    pub fn permutation(&mut self, count: usize) -> Vec<i64> {
        let mut numbers: Vec<i64> = (0..count as i64).collect();
        rand::seq::SliceRandom::shuffle(&mut numbers[..], &mut self.0);
        numbers
    }

    /// `count` different numbers below `bound`.
    pub fn distinct(&mut self, count: usize, bound: usize) -> Vec<usize> {
        let mut chosen = Vec::with_capacity(count);
        while chosen.len() < count {
            let candidate = self.below(bound);
            if !chosen.contains(&candidate) {
                chosen.push(candidate);
            }
        }
        chosen
    }
}
