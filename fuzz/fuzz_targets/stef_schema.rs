//! An input is a schema's text. Once it is accepted, a stream must be able to open with any root.
#![no_main]

use std::sync::Arc;

use streamflow_fuzz::stef::{Reader, Schema};

libfuzzer_sys::fuzz_target!(|text: &str| {
    match Schema::parse(text).map(Arc::new) {
        Ok(schema) => {
            for root in schema.roots() {
                schema.to_json(root).unwrap();
                schema.wire_schema(root).unwrap();
                Reader::new(schema.clone(), root).unwrap();
            }
        }
        Err(error) => assert!((1..=text.lines().count() + 1).contains(&error.line)),
    }
});
