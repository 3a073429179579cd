//! TLS settings, or an error where TLS is not built in.

use dlock_core::target::Certificates;
use dlock_core::{Error, Result};
use redis::{ConnectionAddr, ConnectionInfo};

/// The address, with the template's TLS settings.
pub(crate) fn address(
    host: String,
    port: u16,
    template: Option<&ConnectionInfo>,
) -> Result<ConnectionAddr> {
    let (insecure, tls_params) = match template.map(ConnectionInfo::addr) {
        Some(ConnectionAddr::TcpTls { insecure, tls_params, .. }) => {
            (*insecure, tls_params.clone())
        }
        _ => (false, None),
    };
    let address = ConnectionAddr::TcpTls { host, port, insecure, tls_params };
    // redis-rs takes the process's provider, and panics if there is none. One that is set stays.
    #[cfg(feature = "tls")]
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds everywhere")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    if address.is_supported() { Ok(address) } else { Err(Error::no_tls()) }
}

#[cfg(feature = "tls")]
pub(crate) fn template(certificates: &Certificates) -> Result<ConnectionInfo> {
    let Certificates { root_ca, identity } = certificates.clone();
    let client_tls = identity
        .map(|(client_cert, client_key)| redis::ClientTlsConfig { client_cert, client_key });
    let certificates = redis::TlsCertificates { client_tls, root_cert: root_ca };
    redis::Client::build_with_tls(address(String::new(), 0, None)?, certificates)
        .map(|client| client.get_connection_info().clone())
        .map_err(|error| Error::BadInput(format!("cannot use the certificates: {error}")))
}

#[cfg(not(feature = "tls"))]
pub(crate) fn template(_: &Certificates) -> Result<ConnectionInfo> {
    Err(Error::no_tls())
}
