//! TLS settings, or an error where TLS is not built in. fred itself would go on in plain text.

use dlock_core::Result;
use dlock_core::target::Certificates;
use fred::types::config::{Config, Server};

#[cfg(feature = "tls")]
pub(crate) fn with_certificates(mut config: Config, certificates: &Certificates) -> Result<Config> {
    config.tls = Some(dlock_core::tls::client_config(certificates)?.into());
    Ok(config)
}

#[cfg(not(feature = "tls"))]
pub(crate) fn with_certificates(_: Config, _: &Certificates) -> Result<Config> {
    Err(dlock_core::backend::no_tls())
}

/// The server, whose certificate is for `name` if that is given.
#[cfg(feature = "tls")]
pub(crate) fn server(host: String, port: u16, name: Option<&str>) -> Server {
    Server::new_with_tls(host, port, name.map(Into::into))
}

#[cfg(not(feature = "tls"))]
pub(crate) fn server(host: String, port: u16, _: Option<&str>) -> Server {
    Server::new(host, port)
}
