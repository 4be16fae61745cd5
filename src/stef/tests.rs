use super::plan::Plan;
use super::*;

#[test]
fn the_built_in_roots_have_the_wire_schemas_and_columns_that_senders_expect() {
    let schema = Schema::otel();
    let metrics = [0x0f, 6, 1, 8, 7, 3, 5, 4, 5, 5, 9, 2, 3, 2, 5, 2];
    assert_eq!(schema.wire_schema("Metrics").unwrap(), metrics);
    assert_eq!(schema.wire_schema("Spans").unwrap(), [9, 4, 1, 3, 7, 5, 0x0e, 4, 6, 2]);
    let column_count =
        |root| Plan::new(schema, schema.root(root).unwrap(), None).unwrap().nodes.len();
    assert_eq!([column_count("Metrics"), column_count("Spans")], [121, 94]);
}
