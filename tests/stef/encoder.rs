//! Just enough of a STEF writer for small streams.

use std::io::Write;

use prost::encoding::{decode_varint, encode_varint};

pub const NOTES: &str = "package tests\nstruct Note root {\n  Text string\n}\n";

#[derive(Clone, Default)]
struct Column {
    bytes: Vec<u8>,
    bit_count: usize,
}

impl Column {
    fn bits(&mut self, value: u64, count: usize) {
        for index in (0..count).rev() {
            self.bytes.resize(self.bit_count / 8 + 1, 0);
            self.bytes[self.bit_count / 8] |=
                (value >> index & 1) as u8 * (0x80 >> (self.bit_count % 8));
            self.bit_count += 1;
        }
    }

    fn compact(&mut self, value: u64) {
        let widths = [0, 2, 5, 12, 19, 26, 33, 48];
        let zero_count = widths.iter().position(|width| value >> width == 0).unwrap();
        self.bits(1, zero_count + 1);
        self.bits(value, widths[zero_count]);
    }

    fn signed(&mut self, value: i64) {
        encode_varint(((value << 1) ^ (value >> 63)) as u64, &mut self.bytes);
    }

    fn text(&mut self, text: &str) {
        self.signed(text.len() as i64);
        self.bytes.extend(text.as_bytes());
    }
}

pub fn varints(values: &[usize]) -> Vec<u8> {
    let mut bytes = Vec::new();
    values.iter().for_each(|value| encode_varint(*value as u64, &mut bytes));
    bytes
}

pub fn plain_frame(content: &[u8]) -> Vec<u8> {
    [&varints(&[0, content.len()]), content].concat()
}

/// The fixed header, and a variable one with a wire schema, which may be empty.
pub fn headers(wire_schema: &[u8]) -> Vec<u8> {
    let content = [&varints(&[wire_schema.len()]), wire_schema, &[0]].concat();
    [&b"STEF\x02\x00\x00"[..], &plain_frame(&content)].concat()
}

/// `columns` leaves out those below an empty one.
fn data_frame(record_count: usize, columns: &[Column]) -> Vec<u8> {
    let mut sizes = Column::default();
    columns.iter().for_each(|column| sizes.compact(column.bytes.len() as u64));
    let mut content = [varints(&[record_count, sizes.bytes.len()]), sizes.bytes].concat();
    columns.iter().for_each(|column| content.extend(&column.bytes));
    plain_frame(&content)
}

/// A frame of [`NOTES`]. `None` repeats the record before.
pub fn notes(texts: &[Option<&str>]) -> Vec<u8> {
    let (mut masks, mut column) = (Column::default(), Column::default());
    for text in texts {
        masks.bits(text.is_some().into(), 1);
        text.iter().for_each(|text| column.text(text));
    }
    data_frame(texts.len(), &[masks, column])
}

/// Writes the points of a gauge without a name.
#[derive(Default)]
pub struct Gauge {
    last: i64,
    last_delta: i64,
}

impl Gauge {
    /// `None` is a histogram's point, which a gauge cannot have.
    pub fn frame(&mut self, values: &[Option<i64>]) -> Vec<u8> {
        let [mut root, mut point, mut tag, mut integer, mut histogram] = <[Column; 5]>::default();
        for value in values {
            root.bits(1 << 5, 6);
            point.bits(1 << 2, 4);
            tag.bits(if value.is_some() { 1 } else { 3 }, 3);
            let Some(value) = *value else {
                histogram.bits(0, 5 + 3);
                continue;
            };
            integer.signed(value - self.last - self.last_delta);
            (self.last, self.last_delta) = (value, value - self.last);
        }
        let empty = |count| vec![Column::default(); count];
        let below = if histogram.bytes.is_empty() { 0 } else { 5 };
        let columns = [
            vec![root],
            empty(5),
            vec![point],
            empty(2),
            vec![tag, integer],
            empty(1),
            vec![histogram],
            empty(below + 3),
        ];
        data_frame(values.len(), &columns.concat())
    }
}

/// A frame with a span whose trace id is all 0xab and its own 0xcd, and then repeats of it.
pub fn spans(trace_state: &str, count: usize) -> Vec<u8> {
    let mut columns = vec![Column::default(); 5 + 14];
    columns[0].bits(1 << 3, 4);
    (1..count).for_each(|_| columns[0].bits(0, 4));
    columns[4].bits(0b111, 14);
    columns[5].text(&"ab".repeat(16));
    columns[6].text(&"cd".repeat(8));
    columns[7].text(trace_state);
    data_frame(count, &columns)
}

/// Headers and one plain frame as the Go library compresses them: in one zstd stream with a window
/// of 8 MiB, which is flushed and never ended.
pub fn compressed_stream(mut frame: &[u8]) -> Vec<u8> {
    let _flags_and_size = [decode_varint(&mut frame), decode_varint(&mut frame)];
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(23).unwrap();
    let mut bytes = b"STEF\x02\x00\x01".to_vec();
    for content in [&[0, 0], frame] {
        encoder.write_all(content).and_then(|()| encoder.flush()).unwrap();
        bytes.extend(varints(&[0, content.len(), encoder.get_ref().len()]));
        bytes.append(encoder.get_mut());
    }
    bytes
}
