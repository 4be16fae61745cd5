//! The record that an invocation and its stream's defaults make.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::refusal::{Refusal, Result};
use super::wire::Fields;
use crate::broker::KeyHash;
use crate::proto::ingestion::IngestionDefaults;
use crate::record::Header;

/// For the names and values of the user's headers, defaults included.
const HEADERS_BYTES_MAX: usize = 2 << 10;
const SCOPE_BYTES_MAX: usize = 36;

const HANDLER: &str = "streamflow-handler";
const SCOPE: &str = "streamflow-scope";
const LIMIT_KEY: &str = "streamflow-limit-key";
const IDEMPOTENCY_KEY: &str = "idempotency-key";
const TRACEPARENT: &str = "traceparent";
const TRACESTATE: &str = "tracestate";
const RESERVED_PREFIX: &str = "streamflow-";
/// Goes before a user's header that could be taken for one of the above.
const ESCAPE_PREFIX: &str = "streamflow-user-";

/// Fills in what `fields` leaves to the defaults, and checks the result.
#[inline]
pub(super) fn complete<'a>(fields: &mut Fields<'a>, defaults: &'a IngestionDefaults) -> Result<()> {
    fields.scope = fields.scope.or(defaults.scope.as_deref());
    fields.limit_key = fields.limit_key.or(defaults.limit_key.as_deref());
    fields.service = fields.service.or(defaults.service.as_deref());
    fields.handler = fields.handler.or(defaults.handler.as_deref());
    fields.key = fields.key.or(defaults.key.as_deref());
    let own_count = fields.headers.len();
    for (name, value) in &defaults.headers {
        if !fields.headers[..own_count].iter().any(|(own, _)| own == name) {
            fields.headers.push((name, value));
        }
    }
    check_headers(fields.headers.iter().copied())?;
    check(fields).map_err(|refusal| refusal.at(fields.offset))
}

fn check(fields: &Fields<'_>) -> Result<()> {
    check_scope(fields.scope, fields.limit_key)?;
    let flaw = if fields.limit_key.is_some() && fields.scope.is_none() {
        "a limit key needs a scope"
    } else if fields.idempotency_key == Some("") {
        "the idempotency key is empty: leave it out instead"
    } else if fields.invoke_time_ms.is_some_and(|ms| i64::try_from(ms).is_err()) {
        "the time to invoke at is above 2^63 milliseconds"
    } else {
        return Ok(());
    };
    Err(Refusal::bad_request(flaw))
}

/// A default limit key needs no default scope, since each invocation may bring its own.
pub(super) fn check_defaults(defaults: &IngestionDefaults) -> Result<()> {
    check_headers(defaults.headers.iter().map(|(name, value)| (&**name, &**value)))?;
    check_scope(defaults.scope.as_deref(), defaults.limit_key.as_deref())
}

#[inline]
pub(super) fn check_headers<'a>(headers: impl Iterator<Item = (&'a str, &'a str)>) -> Result<()> {
    let size_bytes: usize = headers.map(|(name, value)| name.len() + value.len()).sum();
    if size_bytes > HEADERS_BYTES_MAX {
        return Err(Refusal::bad_request(format_args!(
            "the headers have {size_bytes} bytes, but the limit is {HEADERS_BYTES_MAX}"
        )));
    }
    Ok(())
}

#[inline]
fn check_scope(scope: Option<&str>, limit_key: Option<&str>) -> Result<()> {
    const RULE: &str = "1 to 36 letters, digits, dots, underscores and hyphens";
    let is_name = |name: &str| {
        (1..=SCOPE_BYTES_MAX).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    };
    if !scope.is_none_or(is_name) {
        return Err(Refusal::bad_request(format_args!("a scope must be {RULE}")));
    }
    if !limit_key.is_none_or(|key| key.splitn(2, '/').all(is_name)) {
        return Err(Refusal::bad_request(format_args!(
            "a limit key must be one part, or two with a slash between, each of {RULE}"
        )));
    }
    Ok(())
}

/// `topic` stands for the service, which may have been left out.
#[inline]
pub(super) fn idempotency(fields: &Fields<'_>, topic: &str) -> Option<KeyHash> {
    let key = fields.idempotency_key?;
    let parts = [fields.scope, Some(topic), fields.key, fields.handler, Some(key)];
    Some(KeyHash::of(&parts.map(|part| part.map(str::as_bytes))))
}

/// Calls `use_headers` with the headers of the record.
#[inline]
pub(super) fn with_headers<T>(
    fields: &Fields<'_>,
    use_headers: impl FnOnce(&[Header<'_>]) -> T,
) -> T {
    let names: SmallVec<[_; 8]> = fields.headers.iter().map(|(name, _)| escape(name)).collect();
    let mut headers = SmallVec::<[Header<'_>; 14]>::new();
    for (name, value) in [
        (HANDLER, fields.handler),
        (SCOPE, fields.scope),
        (LIMIT_KEY, fields.limit_key),
        (IDEMPOTENCY_KEY, fields.idempotency_key),
        (TRACEPARENT, fields.traceparent),
        (TRACESTATE, fields.tracestate),
    ] {
        if let Some(value) = value {
            headers.push((name, Some(value.as_bytes())));
        }
    }
    for (name, (_, value)) in names.iter().zip(&fields.headers) {
        headers.push((name, Some(value.as_bytes())));
    }
    use_headers(&headers)
}

fn escape(name: &str) -> Cow<'_, str> {
    let prefix = name.get(..RESERVED_PREFIX.len()).unwrap_or_default();
    let is_reserved = prefix.eq_ignore_ascii_case(RESERVED_PREFIX)
        || [IDEMPOTENCY_KEY, TRACEPARENT, TRACESTATE]
            .iter()
            .any(|it| it.eq_ignore_ascii_case(name));
    if is_reserved { format!("{ESCAPE_PREFIX}{name}").into() } else { name.into() }
}
