//! Seeded input for the parsers' property tests.

use fastrand::Rng;

/// Text that tends to trip a parser up, whatever its grammar.
const AWKWARD: [&str; 14] = [
    "",
    " ",
    "\0",
    "\n",
    "\r",
    "\\",
    "%",
    "é",
    "İ",
    "ß",
    "東",
    "🌊",
    "\u{feff}",
    "18446744073709551616",
];

/// Runs `case` with the same random numbers every time.
pub fn cases(count: u64, mut case: impl FnMut(&mut Rng)) {
    (0..count).for_each(|seed| case(&mut Rng::with_seed(seed)));
}

pub fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

/// Up to `most` pieces: mostly the grammar's own, which `|` separates.
pub fn text(rng: &mut Rng, pieces: &str, most: usize) -> String {
    let pieces: Vec<_> = pieces.split('|').collect();
    let piece =
        |rng: &mut Rng| if rng.u8(..8) == 0 { pick(rng, &AWKWARD) } else { pick(rng, &pieces) };
    (0..rng.usize(..=most)).map(|_| piece(rng)).collect()
}

pub fn bytes(rng: &mut Rng, most: usize) -> Vec<u8> {
    (0..rng.usize(..=most)).map(|_| rng.u8(..)).collect()
}

/// `original` with a few short ranges dropped, or replaced by noise or by another of its ranges.
pub fn mutated(rng: &mut Rng, original: &[u8]) -> Vec<u8> {
    let range = |rng: &mut Rng, length: usize| {
        let start = rng.usize(..=length);
        start..length.min(start + rng.usize(..12))
    };
    let mut result = original.to_vec();
    for _ in 0..rng.u8(1..4) {
        let replacement = match rng.u8(..4) {
            0 => bytes(rng, 2),
            1 => pick(rng, &AWKWARD).into(),
            _ => original[range(rng, original.len())].to_vec(),
        };
        result.splice(range(rng, result.len()), replacement);
    }
    result
}
