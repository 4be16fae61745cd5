//! The messages of the gRPC services, generated from `proto/`.
#![allow(missing_docs, reason = "the .proto files have the comments")]

/// An encoded `FileDescriptorSet` of them all.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

pub mod ingestion {
    include!(concat!(env!("OUT_DIR"), "/dev.restate.ingress.ingestion.v1.rs"));
}

pub mod stef {
    include!(concat!(env!("OUT_DIR"), "/_.rs"));
}

pub mod health {
    include!(concat!(env!("OUT_DIR"), "/grpc.health.v1.rs"));
}

pub mod reflection {
    include!(concat!(env!("OUT_DIR"), "/grpc.reflection.v1.rs"));
}
