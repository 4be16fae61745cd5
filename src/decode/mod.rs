//! Showing a record's value as JSON, for the REST API and the command line.

mod protobuf;
mod wire;

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, MessageDescriptor};
use serde::Deserialize;
use serde_json::value::RawValue;

use self::protobuf::Flaw;

static OTLP: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let descriptors: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/otlp.bin"));
    DescriptorPool::decode(descriptors).expect("the build has checked them")
});

/// What a record's value is taken to be.
#[derive(Clone, Copy, Debug, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Format {
    /// An OTLP metrics export request, in protobuf
    OtlpMetrics,
    /// An OTLP trace export request, in protobuf
    OtlpSpans,
}

/// Why a value cannot be shown.
#[derive(Debug, thiserror::Error)]
#[error("cannot show the value as an OTLP {}: {flaw}", .format.message().name())]
pub(crate) struct DecodeError {
    format: Format,
    flaw: Flaw,
}

impl Format {
    fn message(self) -> MessageDescriptor {
        let name = match self {
            Self::OtlpMetrics => "streamflow.otlp.ExportMetricsServiceRequest",
            Self::OtlpSpans => "streamflow.otlp.ExportTraceServiceRequest",
        };
        OTLP.get_message_by_name(name).expect("otlp.proto has it")
    }

    /// The value in OTLP's JSON encoding, unless that takes more than `bytes_max`.
    pub(crate) fn to_json(
        self,
        value: &[u8],
        bytes_max: usize,
    ) -> Result<Box<RawValue>, DecodeError> {
        let json = protobuf::to_json(&self.message(), value, bytes_max);
        json.map_err(|flaw| DecodeError { format: self, flaw })
    }
}

#[cfg(test)]
mod tests;
