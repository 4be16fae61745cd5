//! The decoders against the libraries' encoders, without a broker.

use fastrand::Rng;
use streamflow::record::InvalidBatch;

use super::*;

/// Noise, runs and repeats of all lengths and distances.
fn mixture(rng: &mut Rng, size_bytes: usize) -> Vec<u8> {
    let mut bytes = vec![rng.u8(..)];
    while bytes.len() < size_bytes {
        let (bits, start) = (rng.u32(1..18), bytes.len());
        let length = rng.usize(1..1 << bits);
        match rng.u8(..3) {
            0 => {
                bytes.resize(start + length, 0);
                rng.fill(&mut bytes[start..]);
            }
            1 => bytes.resize(start + length, rng.u8(..)),
            _ => {
                let from = start - rng.usize(1..=start.min(70_000));
                bytes.extend_from_within(from..start.min(from + length));
            }
        }
    }
    bytes.truncate(size_bytes);
    bytes
}

fn sample(rng: &mut Rng, value_bits_max: u32) -> (Vec<Vec<u8>>, Bytes) {
    let values = Vec::from_iter((0..rng.usize(1..12)).map(|_| {
        let bits = rng.u32(value_bits_max.saturating_sub(10)..=value_bits_max);
        let size_bytes = rng.usize(..1 << bits);
        mixture(rng, size_bytes)
    }));
    let batch = plain(values.iter().map(|value| (rng.i64(..), rng.u32(..), value)));
    (values, batch)
}

fn values(batch: &Batch) -> Vec<Vec<u8>> {
    let parts = batch.parts().unwrap().map(Result::unwrap);
    let values = |body: streamflow::record::Body| {
        Vec::from_iter(body.records().map(|record| record.unwrap().value.unwrap().to_vec()))
    };
    parts.flat_map(values).collect()
}

#[test]
fn every_style_and_size_is_valid_and_reads_back() {
    for seed in 0..40 {
        let (expected, plain) = sample(&mut Rng::with_seed(seed), 2 + seed as u32 / 2);
        for (codec, compress) in STYLES {
            let sent = compressed(&plain, codec, compress);
            let batch = Batch::validate(sent.clone()).unwrap();
            assert!(*batch.bytes() == sent && values(&batch) == expected, "{codec}, seed {seed}");
        }
    }
}

#[test]
fn a_changed_stream_is_refused_or_readable_and_a_cut_or_extended_one_is_refused() {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let (expected, plain) = sample(rng, if seed % 20 == 0 { 21 } else { 10 });
        for (codec, compress) in STYLES {
            let good = compressed(&plain, codec, compress);
            let at = rng.usize(61..good.len());
            if let Ok(batch) = Batch::validate(edited(&good, at, &[rng.u8(..)])) {
                assert_eq!(values(&batch).len(), expected.len(), "{codec}, seed {seed}");
            }
            for bad in [&good[..at], &[&good[..], &[rng.u8(..)]].concat()] {
                assert!(Batch::validate(edited(bad, 0, &[])).is_err(), "{codec}, seed {seed}");
            }
        }
    }
}

#[test]
fn a_bomb_is_expanded_in_small_parts_up_to_the_limit() {
    let (largest, bomb) = (zeros(1023, 64 << 10), zeros(1024, 64 << 10));
    for (codec, compress) in STYLES {
        let is_one_block = compress(b"a") == raw_snappy(b"a");
        let largest = if is_one_block { zeros(255, 64 << 10) } else { largest.clone() };
        let batch = Batch::validate(compressed(&largest, codec, compress)).unwrap();
        assert!(batch.parts().unwrap().all(|body| body.unwrap().size_bytes() < 1 << 20));
        let refused = Batch::validate(compressed(&bomb, codec, compress));
        assert!(refused.is_err_and(InvalidBatch::is_too_large), "{codec}");
    }
}
