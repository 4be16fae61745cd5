//! Microbenchmarks of the batch format and the native codec: `cargo bench`.

use bytes::Bytes;
use divan::counter::{BytesCount, ItemsCount};
use divan::{Bencher, black_box};
use streamflow::record::{Batch, BatchBuilder, ValidBatch};
use streamflow::wire::{self, Chunks, FrameHeader, REQUEST_ELEMENTS_MAX, v2};

fn main() {
    divan::main();
}

/// A request, as one of the workloads of `streamflow bench` sends it.
#[derive(Clone, Copy)]
struct Shape {
    name: &'static str,
    record_bytes: usize,
    batch_records: usize,
    request_batches: usize,
}

const SHAPES: [Shape; 3] = [
    Shape { name: "bulk", record_bytes: 1024, batch_records: 256, request_batches: 1 },
    Shape { name: "chatty", record_bytes: 100, batch_records: 1, request_batches: 1 },
    Shape { name: "wide", record_bytes: 200, batch_records: 1, request_batches: 8 },
];

impl std::fmt::Display for Shape {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(self.name)
    }
}

impl Shape {
    fn build(self, value: &[u8]) -> ValidBatch {
        let record_bytes = BatchBuilder::record_bytes_max(None, Some(value), &[]);
        let mut builder = BatchBuilder::with_capacity(record_bytes * self.batch_records);
        for _ in 0..self.batch_records {
            builder.push(1_700_000_000_000, None, Some(value), &[]);
        }
        builder.finish(None).expect("every shape has records")
    }

    fn batch(self) -> Bytes {
        self.build(&vec![7; self.record_bytes]).bytes().clone()
    }

    fn request(self) -> v2::Produce {
        let entry = |partition| v2::ProducePartition { partition, batch: self.batch() };
        let partitions = (0..self.request_batches as i32).map(entry).collect();
        v2::Produce { topics: vec![v2::ProduceTopic { name: "events".into(), partitions }] }
    }

    fn counting_a_batch<'a, 'b>(self, bencher: Bencher<'a, 'b>) -> Bencher<'a, 'b> {
        bencher
            .counter(ItemsCount::new(self.batch_records))
            .counter(BytesCount::new(self.batch_records * self.record_bytes))
    }
}

#[divan::bench(args = SHAPES)]
fn batch_build(bencher: Bencher<'_, '_>, shape: Shape) {
    let value = vec![7; shape.record_bytes];
    shape.counting_a_batch(bencher).bench_local(|| shape.build(black_box(&value)));
}

#[divan::bench(args = SHAPES)]
fn batch_validate(bencher: Bencher<'_, '_>, shape: Shape) {
    let batch = shape.batch();
    shape
        .counting_a_batch(bencher)
        .with_inputs(|| batch.clone())
        .bench_local_values(|batch| Batch::validate(batch).expect("the batch is valid"));
}

#[divan::bench(args = SHAPES)]
fn produce_encode(bencher: Bencher<'_, '_>, shape: Shape) {
    let request = shape.request();
    let mut out = Chunks::default();
    bencher.bench_local(|| {
        wire::encode_request(&mut out, black_box(&request));
        drop(black_box(out.take()));
    });
}

#[divan::bench(args = SHAPES)]
fn produce_decode(bencher: Bencher<'_, '_>, shape: Shape) {
    let mut out = Chunks::default();
    wire::encode_request(&mut out, &shape.request());
    let payload = Bytes::from(out.take().concat()).slice(FrameHeader::BYTES..);
    bencher.with_inputs(|| payload.clone()).bench_local_values(|payload| {
        wire::decode::<v2::Produce>(payload, REQUEST_ELEMENTS_MAX).expect("the request is valid")
    });
}
