//! Which servers to trust, for backends that use rustls.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::target::Certificates;
use crate::{Error, Result};

/// A configuration that trusts and presents what `certificates` says.
pub fn client_config(certificates: &Certificates) -> Result<ClientConfig> {
    build(certificates)
        .map_err(|error| Error::bad_input(format!("cannot use the certificates: {error}")))
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds everywhere")]
fn build(certificates: &Certificates) -> Result<ClientConfig, Box<dyn std::error::Error>> {
    let chain = |pem| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let provider = CryptoProvider::get_default().cloned();
    let provider = provider.unwrap_or_else(|| crypto::ring::default_provider().into());
    let pinned = certificates.root_ca.as_deref().map(chain).transpose()?;
    let authorities = if certificates.insecure {
        None
    } else {
        let system = || rustls_native_certs::load_native_certs().certs;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(pinned.clone().unwrap_or_else(system));
        Some(WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?)
    };
    let algorithms = provider.signature_verification_algorithms;
    let verifier = Verifier { authorities, pinned: pinned.unwrap_or_default(), algorithms };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match &certificates.identity {
        Some((certificate, key)) => builder
            .with_client_auth_cert(chain(certificate)?, PrivateKeyDer::from_pem_slice(key)?)?,
        None => builder.with_no_client_auth(),
    })
}

#[derive(Debug)]
struct Verifier {
    /// `None` if the user has asked not to verify.
    authorities: Option<Arc<WebPkiServerVerifier>>,
    /// A server may present one of these itself, although webpki refuses an authority as a server.
    pinned: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(authorities) = &self.authorities else {
            return Ok(ServerCertVerified::assertion());
        };
        match authorities.verify_server_cert(presented, intermediates, name, ocsp, now) {
            // webpki checks the dates first, so any other objection means that they are good.
            Err(rustls::Error::InvalidCertificate(objection))
                if self.pinned.contains(presented) && !is_out_of_date(&objection) =>
            {
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        presented: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, presented, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        presented: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, presented, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn is_out_of_date(objection: &CertificateError) -> bool {
    use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
    matches!(objection, Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. })
}
