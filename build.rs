//! Compiles the protobuf definitions, without `protoc`.

use std::path::PathBuf;

const PROTOS: &[&str] = &[
    "destination.proto",
    "destination_alias.proto",
    "health.proto",
    "ingestion.proto",
    "reflection.proto",
    "reflection_v1alpha.proto",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    PROTOS.iter().for_each(|name| println!("cargo::rerun-if-changed=proto/{name}"));
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).open_files(PROTOS)?;
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    // These are read by reflection, and no service has them.
    println!("cargo::rerun-if-changed=proto/otlp.proto");
    let mut otlp = protox::Compiler::new(["proto"])?;
    std::fs::write(
        out.join("otlp.bin"),
        otlp.open_file("otlp.proto")?.encode_file_descriptor_set(),
    )?;
    Ok(prost_build::Config::new()
        .bytes(["."])
        .btree_map(["."])
        .compile_fds(compiler.file_descriptor_set())?)
}
