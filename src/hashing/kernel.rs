//! MD5's compression function (RFC 1321) for up to 16 messages at once, one in each lane of a vector.
//!
//! Everything that touches a vector is inlined into `dispatch!`, which compiles it once for each instruction set.
//! Debug builds do not inline it, which keeps their stack frames small.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64, u32x16};

pub const LANES: usize = 16;
pub const BLOCK_BYTES: usize = 64;

pub type Block = [u8; BLOCK_BYTES];
pub type State = [u32; 4];

pub const INITIAL_STATE: State = [0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476];
/// The whole part of 2^32 × |sin(step + 1)|.
#[rustfmt::skip]
const SINES: [u32; 64] = [
    0xd76aa478, 0xe8c7b756, 0x242070db, 0xc1bdceee, 0xf57c0faf, 0x4787c62a, 0xa8304613, 0xfd469501,
    0x698098d8, 0x8b44f7af, 0xffff5bb1, 0x895cd7be, 0x6b901122, 0xfd987193, 0xa679438e, 0x49b40821,
    0xf61e2562, 0xc040b340, 0x265e5a51, 0xe9b6c7aa, 0xd62f105d, 0x02441453, 0xd8a1e681, 0xe7d3fbc8,
    0x21e1cde6, 0xc33707d6, 0xf4d50d87, 0x455a14ed, 0xa9e3e905, 0xfcefa3f8, 0x676f02d9, 0x8d2a4c8a,
    0xfffa3942, 0x8771f681, 0x6d9d6122, 0xfde5380c, 0xa4beea44, 0x4bdecfa9, 0xf6bb4b60, 0xbebfbc70,
    0x289b7ec6, 0xeaa127fa, 0xd4ef3085, 0x04881d05, 0xd9d4d039, 0xe6db99e5, 0x1fa27cf8, 0xc4ac5665,
    0xf4292244, 0x432aff97, 0xab9423a7, 0xfc93a039, 0x655b59c3, 0x8f0ccc92, 0xffeff47d, 0x85845dd1,
    0x6fa87e4f, 0xfe2ce6e0, 0xa3014314, 0x4e0811a1, 0xf7537e82, 0xbd3af235, 0x2ad7d2bb, 0xeb86d391,
];
const ROTATIONS: [[u32; 4]; 4] = [[7, 12, 17, 22], [5, 9, 14, 20], [4, 11, 16, 23], [6, 10, 15, 21]];

#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    Scalar,
    Vector(Level),
}

impl Kernel {
    /// The fastest that this CPU has.
    pub fn detect() -> Self {
        let level = Level::new();
        // Unoptimised, vectors are far slower than the `md-5` crate, which is optimised in every profile.
        if level.is_fallback() || cfg!(debug_assertions) { Self::Scalar } else { Self::Vector(level) }
    }

    /// Each that this CPU can run.
    #[cfg(test)]
    pub fn all() -> Vec<Self> {
        let best = Level::new();
        let mut levels = vec![best, Level::baseline()];
        #[cfg(target_arch = "x86_64")]
        levels.extend(best.as_avx2().map(Level::Avx2).into_iter().chain(best.as_sse4_2().map(Level::Sse4_2)));
        levels.into_iter().map(Self::Vector).chain([Self::Scalar]).collect()
    }

    /// Vectors take as long for one message as for 16, so fewer than this are hashed faster one after the other.
    pub fn min_lanes(self) -> usize {
        match self {
            Self::Scalar => usize::MAX,
            #[cfg(target_arch = "x86_64")]
            Self::Vector(level) if level.as_avx2().is_some() => 3,
            Self::Vector(_) => 5,
        }
    }

    /// Advances each state over its blocks. There are at most `LANES`, and all have the same number of blocks.
    pub fn compress(self, lanes: &mut [(&mut State, &[Block])]) {
        match self {
            Self::Vector(level) if lanes.len() >= self.min_lanes() => {
                dispatch!(level, simd => compress_in_lanes(simd, lanes))
            }
            _ => lanes.iter_mut().for_each(|(state, blocks)| md5::block_api::compress(state, blocks)),
        }
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn compress_in_lanes<S: Simd>(simd: S, lanes: &mut [(&mut State, &[Block])]) {
    // A spare lane repeats the first, whose bytes are in the CPU's cache anyway.
    let (mut inputs, mut words) = ([lanes[0].1; LANES], [[0; LANES]; 4]);
    for (lane, (state, blocks)) in lanes.iter().enumerate() {
        inputs[lane] = blocks;
        (0..4).for_each(|word| words[word][lane] = state[word]);
    }
    let mut state = [u32x16::splat(simd, 0); 4];
    for word in 0..4 {
        state[word] = u32x16::from_slice(simd, &words[word]);
    }
    #[expect(clippy::needless_range_loop, reason = "it indexes every lane's input")]
    for index in 0..inputs[0].len() {
        let mut rows = [u32x16::splat(simd, 0); LANES];
        for lane in 0..LANES {
            rows[lane] = u8x64::from_slice(simd, &inputs[lane][index]).bitcast();
        }
        // Four perfect shuffles transpose 16 × 16 words.
        compress_block(&mut state, &shuffle(&shuffle(&shuffle(&shuffle(&rows)))));
    }
    for (lane, (into, _)) in lanes.iter_mut().enumerate() {
        **into = state.map(|word| word[lane]);
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn shuffle<S: Simd>(rows: &[u32x16<S>; LANES]) -> [u32x16<S>; LANES] {
    let mut shuffled = *rows;
    for row in 0..LANES / 2 {
        (shuffled[2 * row], shuffled[2 * row + 1]) = rows[row].interleave(rows[row + LANES / 2]);
    }
    shuffled
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn compress_block<S: Simd>(state: &mut [u32x16<S>; 4], message: &[u32x16<S>; 16]) {
    let mut mixed = *state;
    // Written out, so that each step's word and rotation are constants.
    macro_rules! steps {
        ($($step:literal)*) => { $(mixed = step::<S, $step>(mixed, message);)* };
    }
    steps!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    steps!(32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63);
    for word in 0..4 {
        state[word] += mixed[word];
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn step<S: Simd, const STEP: usize>([a, b, c, d]: [u32x16<S>; 4], message: &[u32x16<S>; 16]) -> [u32x16<S>; 4] {
    let (mixed, word) = match STEP / 16 {
        0 => (d ^ (b & (c ^ d)), STEP),
        1 => (c ^ (d & (b ^ c)), 5 * STEP + 1),
        2 => (b ^ (c ^ d), 3 * STEP + 5),
        _ => (c ^ (b | !d), 7 * STEP),
    };
    let (sum, bits) = (a + (message[word % 16] + SINES[STEP]) + mixed, ROTATIONS[STEP / 16][STEP % 4]);
    [d, b + ((sum << bits) | (sum >> (32 - bits))), b, c]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_agrees_with_the_md5_crate_in_any_number_of_lanes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut data = vec![0; 4096];
        random.fill(&mut data);
        for (kernel, count) in
            Kernel::all().into_iter().flat_map(|kernel| (1..=LANES).map(move |count| (kernel, count)))
        {
            let len = random.usize(1..6);
            let inputs: Vec<&[Block]> =
                (0..count).map(|_| &data[random.usize(..2048)..].as_chunks().0[..len]).collect();
            let mut states: Vec<State> = (0..count).map(|_| [(); 4].map(|()| random.u32(..))).collect();
            let mut expected = states.clone();
            expected.iter_mut().zip(&inputs).for_each(|(state, blocks)| md5::block_api::compress(state, blocks));
            kernel.compress(&mut states.iter_mut().zip(inputs).collect::<Vec<_>>());
            assert_eq!(states, expected, "{kernel:?}, {count} lanes");
        }
    }
}
