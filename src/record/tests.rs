use bytes::Bytes;
use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

type Owned = (i64, Option<Vec<u8>>, Option<Vec<u8>>, Vec<(String, Option<Vec<u8>>)>);

fn records() -> impl Strategy<Value = Vec<Owned>> {
    let bytes = || prop::option::of(prop::collection::vec(any::<u8>(), 0..200));
    let headers = prop::collection::vec((".{0,5}", bytes()), 0..3);
    prop::collection::vec((any::<i64>(), bytes(), bytes(), headers), 1..8)
}

fn codecs() -> impl Strategy<Value = Option<Codec>> {
    prop::option::weighted(0.8, prop::sample::select(&Codec::ALL[..]))
}

fn build(records: &[Owned]) -> ValidBatch {
    build_with(None, records)
}

fn build_with(codec: Option<Codec>, records: &[Owned]) -> ValidBatch {
    let mut builder = BatchBuilder::default();
    for (timestamp_ms, key, value, headers) in records {
        let headers: Vec<_> = headers.iter().map(|(n, v)| (n.as_str(), v.as_deref())).collect();
        let limit = builder.batch_bytes()
            + BatchBuilder::record_bytes_max(key.as_deref(), value.as_deref(), &headers);
        builder.push(*timestamp_ms, key.as_deref(), value.as_deref(), &headers);
        assert!(builder.batch_bytes() <= limit);
    }
    builder.finish_with(codec, None).unwrap()
}

fn read(batch: &Batch) -> Vec<(i64, Owned)> {
    let own = |bytes: Option<&[u8]>| bytes.map(<[u8]>::to_vec);
    let body = batch.body().unwrap();
    let records = body.records().map(Result::unwrap).map(|r| {
        let headers = r.headers.map(|(name, value)| (name.to_owned(), own(value))).collect();
        (r.offset, (r.timestamp_ms, own(r.key), own(r.value), headers))
    });
    records.collect()
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn varints_round_trip(value in any::<i64>(), shift in 0..64) {
        let (value, mut bytes) = (value >> shift, Vec::new());
        varint::put(&mut bytes, value);
        prop_assert_eq!(bytes.len(), varint::size(value));
        prop_assert_eq!(varint::take(&mut &bytes[..]), Some(value));
    }

    #[test]
    fn a_built_batch_is_valid_and_reads_back(records in records(), codec in codecs()) {
        let batch = build_with(codec, &records);
        prop_assert_eq!(batch.header().codec(), Ok(codec));
        prop_assert_eq!(&Batch::validate(batch.bytes().clone()).unwrap(), &batch);
        prop_assert_eq!(read(&batch), (0..).zip(records).collect::<Vec<_>>());
    }

    #[test]
    fn retained_records_keep_their_offsets(
        records in records(), mask in any::<u8>(), codec in codecs(),
    ) {
        let keep = |offset: i64| mask >> offset & 1 == 1;
        let kept = build_with(codec, &records).retain(|record| keep(record.offset)).unwrap();
        prop_assert!(kept.iter().all(|batch| batch.header().codec() == Ok(codec)));
        prop_assert!(kept.iter().all(|batch| batch.verify_checksum().is_ok()));
        let expected: Vec<_> = (0..).zip(records).filter(|(offset, _)| keep(*offset)).collect();
        prop_assert_eq!(kept.as_ref().map(read).unwrap_or_default(), expected);
    }

    #[test]
    fn a_lying_batch_is_refused_or_readable(
        records in records(), at in any::<prop::sample::Index>(), byte in any::<u8>(),
        codec in codecs(),
    ) {
        let mut bytes = build_with(codec, &records).bytes().to_vec();
        *at.get_mut(&mut bytes) = byte;
        header::seal(&mut bytes);
        if let Ok(batch) = Batch::validate(bytes.into()) {
            prop_assert_eq!(read(&batch).len(), batch.header().record_count() as usize);
        }
    }
}

#[test]
fn a_changed_or_cut_batch_is_refused() {
    let good = build(&[(1, None, Some(b"value".to_vec()), vec![])]).bytes().clone();
    let mut changed = good.to_vec();
    *changed.last_mut().unwrap() ^= 1;
    assert_eq!(Batch::validate(changed.into()), Err(InvalidBatch::Checksum));
    assert_eq!(Batch::validate(good.slice(..good.len() - 1)), Err(InvalidBatch::Length));
    assert_eq!(Batch::validate(Bytes::new()), Err(InvalidBatch::Length));
}

#[test]
fn a_record_has_a_limited_number_of_headers() {
    let with = |count| {
        Batch::validate(
            build(&[(1, None, None, vec![(String::new(), None); count])]).bytes().clone(),
        )
    };
    assert!(with(HEADERS_MAX).is_ok());
    assert_eq!(with(HEADERS_MAX + 1), Err(InvalidBatch::TooManyHeaders));
}

#[test]
fn an_unset_max_timestamp_is_filled_in() {
    let good = build(&[(7, None, None, vec![]), (9, None, None, vec![])]);
    let unset = Batch::edited(good.bytes().to_vec(), |batch| {
        header::set(batch, header::MAX_TIMESTAMP, (-1i64).to_be_bytes());
    });
    assert_eq!(Batch::validate(unset.bytes().clone()).unwrap(), good);
}

#[test]
fn sequences_wrap_to_zero() {
    let stamp = ProducerStamp { id: 1, epoch: 0, sequence: i32::MAX - 1 };
    assert_eq!(stamp.advanced(3).sequence, 1);
}

#[test]
fn keys_land_where_kafka_puts_them() {
    // Kafka's murmur2 of "foobar" is -790332482, and of "abc" 479470107.
    assert_eq!(partition_for_key(b"foobar", 1000), (-790_332_482i32 & i32::MAX) as u32 % 1000);
    assert_eq!(partition_for_key(b"abc", 1000), 107);
}
