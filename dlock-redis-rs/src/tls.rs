//! TLS settings, or an error where TLS is not built in.

use dlock_core::Result;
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
        _ if cfg!(feature = "tls") => (false, None),
        // Another crate may have turned on redis-rs's rustls, which panics with no provider.
        _ => return Err(dlock_core::backend::no_tls()),
    };
    let address = ConnectionAddr::TcpTls { host, port, insecure, tls_params };
    // redis-rs takes the process's provider, and panics if there is none. One that is set stays.
    #[cfg(feature = "tls")]
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds everywhere")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    if address.is_supported() { Ok(address) } else { Err(dlock_core::backend::no_tls()) }
}

/// Shakes hands by a configuration of dlock's, which redis-rs has no way to take.
#[cfg(feature = "tls")]
pub(crate) async fn secure(
    stream: Box<dyn crate::socket::Stream>,
    name: &str,
    config: std::sync::Arc<rustls::ClientConfig>,
) -> std::io::Result<impl crate::socket::Stream + use<>> {
    let name = name.to_owned().try_into().map_err(std::io::Error::other)?;
    tokio_rustls::TlsConnector::from(config).connect(name, stream).await
}

#[cfg(all(test, not(feature = "tls")))]
mod tests {
    use super::*;

    #[test]
    fn tls_names_the_feature_whatever_redis_rs_was_built_with() {
        assert_eq!(address("cache".into(), 6380, None).err(), Some(dlock_core::backend::no_tls()));
    }
}
