//! What clients are told about this node.

use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

/// A broker is a cluster of one, which leads every partition.
pub(super) const NODE_ID: i32 = 0;

const HOST_BYTES_MAX: usize = 253;

/// This node, as its operator has set it up.
#[derive(Clone, Debug)]
pub struct Node {
    /// Where the binary protocols are served.
    pub listening: SocketAddr,
    /// Where clients are sent. Without it, each is sent to the address that it reached.
    pub advertised: Option<HostPort>,
    /// Where the data is.
    pub data_dir: PathBuf,
}

/// An address whose host may be a name that only clients can resolve.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub(super) host: String,
    pub(super) port: u16,
}

/// The text is not an address that a client could connect to.
#[derive(Debug, thiserror::Error)]
#[error("it must be a name or an address that clients can reach, a colon, and a port above 0")]
pub struct InvalidHostPort;

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_canonical().to_string(), port: address.port() }
    }
}

impl FromStr for HostPort {
    type Err = InvalidHostPort;

    fn from_str(text: &str) -> Result<Self, InvalidHostPort> {
        let (host, port) = text.rsplit_once(':').ok_or(InvalidHostPort)?;
        let port = port.parse().ok().filter(|&port| port > 0).ok_or(InvalidHostPort)?;
        let in_name = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(ip) => {
                Some(ip).filter(|ip| ip.parse().is_ok_and(|ip: Ipv6Addr| !ip.is_unspecified()))
            }
            None => Some(host).filter(|name| {
                (1..=HOST_BYTES_MAX).contains(&name.len())
                    && name.bytes().all(in_name)
                    && *name != "0.0.0.0"
            }),
        };
        Ok(Self { host: host.ok_or(InvalidHostPort)?.to_owned(), port })
    }
}
