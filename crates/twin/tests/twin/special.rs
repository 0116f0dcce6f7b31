//! The special functions give what an H200 gave. `card` compares every input.

use sha2::{Digest, Sha256};
use verbatim_twin::special::{ex2, lg2, rcp};

type Function = fn(f32) -> f32;

pub const INSTRUCTIONS: [(&str, Function); 3] =
    [("ex2.approx.ftz.f32", ex2), ("rcp.approx.ftz.f32", rcp), ("lg2.approx.f32", lg2)];

/// Each record is the start of the SHA-256 of the results for 2^23 floats, from the one given away from zero.
#[test]
fn every_entry_of_every_table_is_the_cards() {
    let records: [(Function, f32, &str); 5] = [
        (ex2, 1.0, "cce5df10202dbfcde720ca54"),
        (ex2, -1.0, "503d2238b9f4c00e8686f80a"),
        (rcp, 1.0, "c408381446132e07fa5581e9"),
        (lg2, 1.0, "7fd9be9a924e40a0ee18ba20"),
        (lg2, 0.5, "883e42d8f751983063b4c93a"),
    ];
    for (function, first, recorded) in records {
        let results: Vec<_> =
            (first.to_bits()..).take(1 << 23).map(|x| function(f32::from_bits(x)).to_le_bytes()).collect();
        assert_eq!(const_hex::encode(&Sha256::digest(results.as_flattened())[..12]), recorded);
    }
}

#[test]
fn the_edges_are_the_cards() {
    // An input, and the results of `INSTRUCTIONS`.
    let records: [[u32; 4]; 14] = [
        [0x0000_0000, 0x3f80_0000, 0x7f80_0000, 0xff80_0000],
        [0x0000_0001, 0x3f80_0000, 0x7f80_0000, 0xc315_0000],
        [0x0080_0000, 0x3f80_0000, 0x7e80_0000, 0xc2fb_ffff],
        [0x42ff_ffff, 0x7f7f_ffa8, 0x3c00_0001, 0x40df_ffff],
        [0x4300_0000, 0x7f80_0000, 0x3c00_0000, 0x40e0_0000],
        [0x7e80_0000, 0x7f80_0000, 0x0080_0000, 0x42fc_0000],
        [0x7e80_0001, 0x7f80_0000, 0x0000_0000, 0x42fc_0000],
        [0x7f80_0000, 0x7f80_0000, 0x0000_0000, 0x7f80_0000],
        [0x8000_0000, 0x3f80_0000, 0xff80_0000, 0xff80_0000],
        [0xb3ff_ffff, 0x3f80_0000, 0xcb00_0001, 0x7fff_ffff],
        [0xb400_0000, 0x3f7f_fffe, 0xcb00_0000, 0x7fff_ffff],
        [0xc2ff_ffff, 0x0000_0000, 0xbc00_0001, 0x7fff_ffff],
        [0xff80_0000, 0x0000_0000, 0x8000_0000, 0x7fff_ffff],
        [0xff80_0001, 0x7fff_ffff, 0x7fff_ffff, 0x7fff_ffff],
    ];
    for [input, results @ ..] in records {
        assert_eq!(INSTRUCTIONS.map(|(_, function)| function(f32::from_bits(input)).to_bits()), results, "{input:#x}");
    }
}
