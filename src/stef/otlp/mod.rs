//! Records of OpenTelemetry's schema as OTLP export requests.
//!
//! Fields are read by their places in `proto/otel.stef`, and written under OTLP's numbers.

mod metrics;
mod protobuf;
mod spans;

use self::protobuf::{Message, Result};
use super::{Invalid, Value};

/// More than the heads of the messages around a record can take.
const FRAMING_BYTES: usize = 32;

/// What a stream carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Data points, under the root `Metrics`.
    Metrics,
    /// Spans, under the root `Spans`.
    Spans,
}

/// A resource, a scope or a metric, under which successive records are grouped.
#[derive(Default)]
struct Group {
    /// What `head` was made from. Holding it keeps its address from being used again.
    source: Option<Value>,
    /// Its own fields, encoded.
    head: Message,
    /// For a metric, the field that holds its points, and what that has besides.
    inner: Option<(u8, Message)>,
}

/// Gathers records into requests, in their order.
pub struct OtlpWriter {
    signal: Signal,
    request_bytes: usize,
    request_bytes_max: usize,
    groups: [Group; 3],
    /// How many of the groups are open in `request`.
    open_count: usize,
    /// Where each unfinished message starts, with the number of its group.
    starts: Vec<(usize, usize)>,
    request: Message,
    record: Message,
}

impl OtlpWriter {
    /// Requests take up to `request_bytes`, or for a single record up to `request_bytes_max`.
    pub fn new(signal: Signal, request_bytes: usize, request_bytes_max: usize) -> Self {
        Self {
            signal,
            request_bytes: request_bytes.min(request_bytes_max),
            request_bytes_max,
            groups: Default::default(),
            open_count: 0,
            starts: Vec::new(),
            request: Message::default(),
            record: Message::default(),
        }
    }

    /// Adds a record, or after an error nothing. If it starts a new request, the one before is
    /// returned.
    pub fn push(&mut self, record: &Value) -> Result<Option<Vec<u8>>, Invalid> {
        self.record.restart(self.request_bytes_max);
        let group_count = match self.signal {
            Signal::Metrics => {
                let [_, metric, resource, scope, attributes, point] = record.fields();
                self.regroup([resource, scope, metric])?;
                metrics::point(&mut self.record, metric.resolved(), attributes, point)?;
                3
            }
            Signal::Spans => {
                let [_, resource, scope, span] = record.fields();
                self.regroup([resource, scope])?;
                spans::span(&mut self.record, span)?;
                2
            }
        };
        let heads_bytes: usize = self.groups.iter().map(|group| group.head.bytes.len()).sum();
        let size_bytes = FRAMING_BYTES + heads_bytes + self.record.bytes.len();
        if size_bytes > self.request_bytes_max {
            return Err(Invalid::TOO_LARGE);
        }
        let is_full = self.request.bytes.len() + FRAMING_BYTES + size_bytes > self.request_bytes;
        let full = if is_full { self.finish() } else { None };

        for level in self.open_count..group_count {
            let Group { head, inner, .. } = &self.groups[level];
            let number = if level == 0 { 1 } else { 2 };
            for (number, head) in
                [(number, head)].into_iter().chain(inner.as_ref().map(|it| (it.0, &it.1)))
            {
                self.starts.push((self.request.open(number), level));
                self.request.bytes.extend_from_slice(&head.bytes);
            }
        }
        self.open_count = group_count;
        self.request.bytes(if self.signal == Signal::Metrics { 1 } else { 2 }, &self.record.bytes);
        Ok(full)
    }

    /// The request so far, unless it is empty. The next record starts another.
    pub fn finish(&mut self) -> Option<Vec<u8>> {
        self.close_from(0);
        self.record.bytes.shrink_to(self.request_bytes);
        let size_bytes = self.request.bytes.len();
        (size_bytes > 0).then(|| {
            std::mem::replace(
                &mut self.request.bytes,
                Vec::with_capacity(size_bytes.min(self.request_bytes)),
            )
        })
    }

    /// The memory of its buffers, which a record that is refused can grow too.
    pub fn memory_bytes(&self) -> usize {
        let heads = self.groups.iter().map(|group| &group.head);
        heads.chain([&self.request, &self.record]).map(|message| message.bytes.capacity()).sum()
    }

    #[inline]
    fn regroup<const N: usize>(&mut self, sources: [&Value; N]) -> Result<()> {
        for (level, source) in sources.into_iter().enumerate() {
            if !self.groups[level].source.as_ref().is_some_and(|old| old.is_same_shared(source)) {
                self.close_from(level);
                self.groups[level].describe(level, source, self.request_bytes_max)?;
            }
        }
        Ok(())
    }

    fn close_from(&mut self, level: usize) {
        while let Some((start, _)) = self.starts.pop_if(|(_, of)| *of >= level) {
            self.request.close(start);
        }
        self.open_count = self.open_count.min(level);
    }
}

impl Group {
    fn describe(&mut self, level: usize, source: &Value, bytes_max: usize) -> Result<()> {
        self.source = None;
        self.head.restart(bytes_max);
        match level {
            0 => resource(&mut self.head, source.resolved())?,
            1 => scope(&mut self.head, source.resolved())?,
            _ => {
                let (number, data) = self.inner.get_or_insert_default();
                data.restart(bytes_max);
                *number = metrics::metric(&mut self.head, data, source.resolved())?;
            }
        }
        self.source = Some(Value { shared: source.shared.clone(), ..Value::default() });
        Ok(())
    }
}

fn resource(out: &mut Message, resource: &Value) -> Result<()> {
    let [schema_url, attributes, dropped_count] = resource.fields();
    out.nested(1, |out| {
        out.attributes(1, attributes)?;
        out.uint32(2, dropped_count.bits)
    })?;
    out.string(3, schema_url)
}

fn scope(out: &mut Message, scope: &Value) -> Result<()> {
    let [name, version, schema_url, attributes, dropped_count] = scope.fields();
    out.nested(1, |out| {
        out.string(1, name)?;
        out.string(2, version)?;
        out.attributes(3, attributes)?;
        out.uint32(4, dropped_count.bits)
    })?;
    out.string(3, schema_url)
}
