//! TLS settings, or an error where TLS is not built in. fred itself would go on in plain text.

use dlock_core::target::Certificates;
use dlock_core::{Error, Result};
use fred::types::config::Config;

#[cfg(feature = "tls")]
pub(crate) fn with_certificates(mut config: Config, certificates: &Certificates) -> Result<Config> {
    let client = client_config(certificates)
        .map_err(|error| Error::BadInput(format!("cannot use the certificates: {error}")))?;
    config.tls = Some(client.into());
    Ok(config)
}

#[cfg(feature = "tls")]
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds everywhere")]
fn client_config(
    certificates: &Certificates,
) -> Result<rustls::ClientConfig, Box<dyn std::error::Error>> {
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, PrivateKeyDer};

    let chain = |pem| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(match &certificates.root_ca {
        Some(pem) => chain(pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let builder = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::ring::default_provider().into(),
    )
    .with_safe_default_protocol_versions()?
    .with_root_certificates(roots);
    Ok(match &certificates.identity {
        Some((certificate, key)) => builder
            .with_client_auth_cert(chain(certificate)?, PrivateKeyDer::from_pem_slice(key)?)?,
        None => builder.with_no_client_auth(),
    })
}

#[cfg(not(feature = "tls"))]
pub(crate) fn with_certificates(_: Config, _: &Certificates) -> Result<Config> {
    Err(Error::no_tls())
}
