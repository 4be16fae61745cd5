//! What a request's headers ask for.

use std::time::Duration;

use http::request::Parts;
use http::{HeaderValue, Method, header};

use super::status::{Code, Status};
use super::{ROUTES, Route};
use crate::record::Codec;

pub(super) const ACCEPTED_ENCODINGS: &str = "identity,gzip,zstd";

pub(super) struct Head {
    pub(super) route: &'static Route,
    pub(super) codec: Option<Codec>,
    pub(super) timeout: Option<Duration>,
}

pub(super) fn is_grpc(request: &Parts) -> bool {
    let content_type = request.headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
    let essence = content_type.and_then(|text| text.split(|byte| *byte == b';').next());
    let is = |name: &[u8]| essence.is_some_and(|text| text.trim_ascii().eq_ignore_ascii_case(name));
    request.method == Method::POST && (is(b"application/grpc") || is(b"application/grpc+proto"))
}

impl Head {
    pub(super) fn parse(request: &Parts) -> Result<Self, Status> {
        let path = request.uri.path();
        let route = ROUTES.iter().find(|route| path.strip_prefix('/') == Some(route.method));
        let unknown = || Status::new(Code::Unimplemented, format!("there is no method {path}"));
        let text =
            |name| request.headers.get(name).map(|text| String::from_utf8_lossy(text.as_bytes()));
        Ok(Self {
            route: route.ok_or_else(unknown)?,
            codec: text("grpc-encoding").map_or(Ok(None), |name| codec(&name))?,
            timeout: text("grpc-timeout").map(|text| timeout(&text)).transpose()?,
        })
    }
}

fn codec(name: &str) -> Result<Option<Codec>, Status> {
    match name.to_ascii_lowercase().as_str() {
        "identity" => Ok(None),
        "gzip" => Ok(Some(Codec::Gzip)),
        "zstd" => Ok(Some(Codec::Zstd)),
        _ => {
            let message = format!("grpc-encoding is {name:?}: use one of {ACCEPTED_ENCODINGS}");
            Err(Status::new(Code::Unimplemented, message))
        }
    }
}

fn timeout(text: &str) -> Result<Duration, Status> {
    let parse = || {
        let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
        let unit = match unit {
            "H" => Duration::from_secs(3600),
            "M" => Duration::from_secs(60),
            "S" => Duration::from_secs(1),
            "m" => Duration::from_millis(1),
            "u" => Duration::from_micros(1),
            "n" => Duration::from_nanos(1),
            _ => return None,
        };
        unit.checked_mul(digits.parse().ok().filter(|_| digits.len() <= 8)?)
    };
    parse().ok_or_else(|| {
        let message = format!("grpc-timeout is {text:?}, not up to 8 digits and one of HMSmun");
        Status::new(Code::Internal, message)
    })
}
