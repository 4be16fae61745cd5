//! Calls to a broker's REST API.

use std::time::Duration;

use anyhow::{Context, anyhow};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::{Method, Request};

use super::print_line;

pub(super) const UNEXPECTED_REPLY: &str = "the broker's reply is not as expected";

/// The fixed parts of a path are matched as they are sent, and have hyphens.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const REPLY_BYTES_MAX: u64 = 256 << 20;

/// Where the REST API is.
#[derive(Debug, clap::Args)]
pub(crate) struct Api {
    /// The broker's REST address
    #[arg(long, global = true, value_name = "HOST:PORT", env = "STREAMFLOW_HTTP")]
    #[arg(default_value = "127.0.0.1:8080")]
    http: String,
}

impl Api {
    pub(crate) fn at(address: &str) -> Self {
        Self { http: address.to_owned() }
    }

    /// Prints the names in a collection, one a line or as a JSON array.
    pub(super) fn print_names(&self, collection: &str, json: bool) -> anyhow::Result<()> {
        let reply = self.call(Method::GET, &[collection], None)?;
        if json {
            return print_line(reply);
        }
        let names: Vec<String> = serde_json::from_value(reply).context(UNEXPECTED_REPLY)?;
        names.iter().try_for_each(print_line)
    }

    /// Calls `/api/` followed by `path`. An empty reply is `null`, and a refusal is an error with
    /// the broker's message.
    pub(crate) fn call(
        &self,
        method: Method,
        path: &[&str],
        body: Option<Value>,
    ) -> anyhow::Result<Value> {
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        self.send(method, path, "application/json", body.into_bytes())
    }

    /// Like [`Self::call`], with a body of any type.
    pub(super) fn send(
        &self,
        method: Method,
        path: &[&str],
        content_type: &str,
        body: Vec<u8>,
    ) -> anyhow::Result<Value> {
        let address = self.http.trim_start_matches("http://").trim_end_matches('/');
        let segments = path.iter().map(|text| utf8_percent_encode(text, ESCAPED));
        let path: String = segments.map(|segment| format!("/{segment}")).collect();
        let request = Request::builder()
            .method(method)
            .uri(format!("http://{address}/api{path}"))
            .header("content-type", content_type)
            .body(body)
            .with_context(|| format!("--http {:?} is not a HOST:PORT address", self.http))?;

        let no_answer = || format!("no answer from a REST API at {address} (set it with --http)");
        let mut response = agent().run(request).with_context(no_answer)?;
        let body = response.body_mut().with_config().limit(REPLY_BYTES_MAX).read_to_vec();
        let body = body.with_context(no_answer)?;
        let reply = if body.is_empty() { Ok(Value::Null) } else { serde_json::from_slice(&body) };

        let status = response.status();
        let foreign = || anyhow!("{address} answered {status}, but not as StreamFlow does");
        match reply {
            Ok(reply) if status.is_success() => Ok(reply),
            Ok(reply) => Err(reply["message"].as_str().map_or_else(foreign, |m| anyhow!("{m}"))),
            Err(_) => Err(foreign()),
        }
    }
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder()
        // The native protocol goes straight to the broker, so this does too.
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_global(Some(CALL_TIMEOUT))
        .build()
        .into()
}
