//! What all services share, and the standard services.

use std::io::Write;
use std::time::Duration;

use prost::Message;
use prost_types::FileDescriptorProto;
use streamflow::proto::health::health_check_response::ServingStatus::{self, *};
use streamflow::proto::health::*;
use streamflow::proto::ingestion::ErrorKind;
use streamflow::proto::reflection::server_reflection_request::MessageRequest;
use streamflow::proto::reflection::server_reflection_response::MessageResponse;
use streamflow::proto::reflection::*;

use crate::client::*;
use crate::common::Server;

fn about(service: &str) -> HealthCheckRequest {
    HealthCheckRequest { service: service.into() }
}

async fn health(call: &mut Call) -> ServingStatus {
    call.next::<HealthCheckResponse>().await.unwrap().status()
}

pub fn compress(encoding: &str, bytes: &[u8]) -> Vec<u8> {
    if encoding == "zstd" {
        return prefixed(1, &zstd::encode_all(bytes, 1).unwrap());
    }
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    prefixed(1, &encoder.finish().unwrap())
}

#[tokio::test]
async fn one_port_serves_rest_and_health_and_refuses_other_http2() {
    let server = Server::smallest();
    let channel = Channel::connect(&server).await;
    for service in ["", "grpc.health.v1.Health"] {
        let mut call = channel.ask(CHECK, &about(service)).await;
        assert_eq!((health(&mut call).await, call.status().await.0), (Serving, 0));
    }
    let status = channel.ask(CHECK, &about("né%")).await.status().await;
    assert_eq!(status, (5, "there is no service \"n%C3%A9%25\"".into()));
    assert_eq!(health(&mut channel.ask(WATCH, &about("other")).await).await, ServiceUnknown);
    let mut list = channel.ask("grpc.health.v1.Health/List", &()).await;
    assert_eq!(list.next::<HealthListResponse>().await.unwrap().statuses[""].status(), Serving);
    assert_eq!(server.request("GET", "/topics", "").0, 200);

    let request = http::Request::get("http://broker/api/topics").body(()).unwrap();
    let mut response = channel.0.clone().send_request(request, true).unwrap().0.await.unwrap();
    assert_eq!(response.status(), 415);
    let text = response.body_mut().data().await.unwrap().unwrap();
    assert!(str::from_utf8(&text).unwrap().contains("HTTP/1.1"));
}

#[tokio::test]
async fn reflection_describes_every_service_that_it_lists() {
    let server = Server::smallest();
    let channel = Channel::connect(&server).await;
    for version in ["v1", "v1alpha"] {
        let method = format!("grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
        let mut call = channel.call(&method, &[]).await;
        let mut ask = async |request| {
            let message_request = Some(request);
            call.send(framed(&ServerReflectionRequest { host: String::new(), message_request }));
            call.next::<ServerReflectionResponse>().await.unwrap().message_response.unwrap()
        };
        let listed = ask(MessageRequest::ListServices(String::new())).await;
        let MessageResponse::ListServicesResponse(listed) = listed else { panic!("{listed:?}") };
        assert!(listed.service.iter().any(|service| INGEST.starts_with(&service.name)));
        for ServiceResponse { name } in listed.service {
            let found = ask(MessageRequest::FileContainingSymbol(name.clone())).await;
            let MessageResponse::FileDescriptorResponse(found) = found else { panic!("{found:?}") };
            let files = found.file_descriptor_proto.into_iter().map(FileDescriptorProto::decode);
            let files: Vec<_> = files.map(Result::unwrap).collect();
            let full_name = format!("{}.{}", files[0].package(), files[0].service[0].name());
            assert_eq!(full_name.trim_start_matches('.'), name);
            let has = |import: &String| files.iter().any(|file| file.name() == import);
            assert!(files[0].dependency.iter().all(has));
        }
        let missing = ask(MessageRequest::FileByFilename("none.proto".into())).await;
        assert!(matches!(missing, MessageResponse::ErrorResponse(error) if error.error_code == 5));
    }
}

#[tokio::test]
async fn messages_may_be_split_and_joined_anywhere() {
    let server = Server::smallest();
    let channel = Channel::connect(&server).await;
    for frame_bytes in [1, 7, 100, 1 << 20] {
        let topic = format!("cut-{frame_bytes}");
        let mut call = channel.call(INGEST, &[]).await;
        let bytes = [start("", to(&topic)), invocations(0..3000)].concat();
        bytes.chunks(frame_bytes).for_each(|frame| call.send(frame.to_vec()));
        call.finish();
        assert_eq!(call.ending().await, (Some(2999), None));
        assert_eq!(stored(&server, &topic), Vec::from_iter(0..3000));
    }
}

#[tokio::test]
async fn gzip_and_zstd_are_expanded_up_to_the_limit() {
    let server = Server::smallest();
    let channel = Channel::connect(&server).await;
    for encoding in ["gzip", "zstd"] {
        let mut call = channel.call(INGEST, &[("grpc-encoding", encoding)]).await;
        call.send(compress(encoding, &start("", to(encoding))[5..]));
        call.send([compress(encoding, &invocations([1])[5..]), invocations([2])].concat());
        call.send(compress(encoding, &sized(3, 900_000)[5..]));
        call.acknowledged(3).await;
        let records = records(&server, encoding);
        let lengths = records.iter().map(|record| record["value"].as_str().unwrap().len());
        assert_eq!(Vec::from_iter(lengths), [1, 1, 900_000]);

        call.send(compress(encoding, &vec![0; 200 << 20]));
        let (code, message) = call.status().await;
        assert!(code == 8 && message.contains("expands to more than"), "{message}");
    }
    server.assert_within_least_memory();
}

#[tokio::test]
async fn a_bad_call_gets_a_status_that_names_the_cause_and_spares_the_connection() {
    let server = Server::smallest();
    let channel = Channel::connect(&server).await;
    let (good, gzip) = (framed(&about("")), Some(("grpc-encoding", "gzip")));
    for (method, header, bytes, code, cause) in [
        ("no.Such/Method", None, good.clone(), 12, "no method /no.Such/Method"),
        (CHECK, Some(("grpc-encoding", "br")), good.clone(), 12, "identity,gzip,zstd"),
        (CHECK, Some(("grpc-timeout", "1 day")), good.clone(), 13, "grpc-timeout"),
        (CHECK, None, Vec::new(), 12, "exactly one"),
        (CHECK, None, good.repeat(2), 12, "exactly one"),
        (CHECK, None, prefixed(2, b""), 13, "flag is 2"),
        (CHECK, None, prefixed(1, b""), 13, "names no compression"),
        (CHECK, gzip, prefixed(1, b"not gzip"), 13, "gzip data is malformed"),
        (CHECK, None, prefixed(0, &[0xff]), 13, "decode"),
        (CHECK, None, vec![0, 0, 0, 0, 9, 1], 13, "middle of a message"),
        (INGEST, None, sized(0, 100_000)[..50_000].to_vec(), 13, "middle of a message"),
        (CHECK, None, prefixed(0, &[0; 4097]), 8, "the limit is 4096"),
        (INGEST, None, vec![0, 0xff, 0xff, 0xff, 0xff], 8, "the limit is 11534336"),
    ] {
        let mut call = channel.call(method, header.as_slice()).await;
        call.send(bytes);
        call.finish();
        let status = call.status().await;
        assert!(status.0 == code && status.1.contains(cause), "{cause}: {status:?}");
    }
    assert_eq!(health(&mut channel.ask(CHECK, &about("")).await).await, Serving);
}

#[tokio::test]
async fn a_call_ends_at_its_deadline_or_when_it_is_cancelled() {
    let server = Server::smallest();
    let channel = Channel::connect(&server).await;
    let mut call = channel.call(WATCH, &[("grpc-timeout", "300m")]).await;
    call.send(framed(&about("")));
    call.finish();
    assert_eq!(call.status().await.0, 4);

    // More than there is memory for, unless each is gone after its reset.
    for _ in 0..500 {
        let mut call = channel.ask(WATCH, &about("")).await;
        assert_eq!(health(&mut call).await, Serving);
        call.out.send_reset(h2::Reason::CANCEL);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn shutdown_acknowledges_what_it_stored_and_sends_goaway() {
    let mut server = Server::smallest();
    let channel = Channel::connect(&server).await;
    let mut watch = channel.ask(WATCH, &about("")).await;
    assert_eq!(health(&mut watch).await, Serving);
    let mut call = channel.ingest(start("p", to("t"))).await;
    call.send(invocations([0]));
    call.acknowledged(0).await;
    call.send(invocations(1..9000));
    tokio::time::sleep(Duration::from_millis(2)).await;
    assert!(server.stop().success());

    let (last, error) = call.ending().await;
    assert_eq!(error, Some((ErrorKind::ShuttingDown, None)));
    assert_eq!((health(&mut watch).await, watch.status().await.0), (NotServing, 14));
    assert!(channel.0.clone().ready().await.unwrap_err().is_go_away());
    server.restart();
    assert_eq!(stored(&server, "t"), Vec::from_iter(0..=last.unwrap()));
}
