use std::{
    fmt, fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use tempfile::TempDir;

use crate::Result;

/// A private certificate authority, with a server and a client certificate that it signed.
///
/// Clones share the files, which are removed with the last clone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Certificates {
    /// The authority's certificate, for clients to trust.
    pub ca: Pem,
    /// The server's certificate, good for `127.0.0.1` and `localhost`.
    pub server_cert: Pem,
    /// The server's private key, in PKCS #8.
    pub server_key: Pem,
    /// The client's certificate.
    pub client_cert: Pem,
    /// The client's private key, in PKCS #8.
    pub client_key: Pem,
}

impl Certificates {
    /// Makes a new set, unrelated to any other.
    pub fn generate() -> Result<Self> {
        let directory = Arc::new(TempDir::with_prefix("dlock-tls-")?);
        let [ca, server_cert, server_key, client_cert, client_key] =
            issue().map_err(io::Error::other)?;
        Ok(Self {
            ca: Pem::save(&directory, "ca.crt", ca)?,
            server_cert: Pem::save(&directory, "server.crt", server_cert)?,
            server_key: Pem::save(&directory, "server.key", server_key)?,
            client_cert: Pem::save(&directory, "client.crt", client_cert)?,
            client_key: Pem::save(&directory, "client.key", client_key)?,
        })
    }
}

/// A certificate or key in PEM form, both in memory and in a file.
#[derive(Clone)]
pub struct Pem {
    text: String,
    path: PathBuf,
    _directory: Arc<TempDir>,
}

impl Pem {
    fn save(directory: &Arc<TempDir>, name: &str, text: String) -> io::Result<Self> {
        let path = directory.path().join(name);
        fs::write(&path, &text)?;
        Ok(Self { text, path, _directory: directory.clone() })
    }

    /// The contents.
    pub fn bytes(&self) -> &[u8] {
        self.text.as_bytes()
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl fmt::Debug for Pem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Pem").field(&self.path).finish()
    }
}

/// The PEM texts, in the order of the fields of [`Certificates`].
fn issue() -> Result<[String; 5], rcgen::Error> {
    use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};

    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "dlock-testkit authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let sign = |name: &str, purposes| {
        let mut leaf = CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()])?;
        leaf.distinguished_name.push(DnType::CommonName, name);
        leaf.extended_key_usages = purposes;
        let key = KeyPair::generate()?;
        Ok::<_, rcgen::Error>((leaf.signed_by(&key, &authority)?.pem(), key.serialize_pem()))
    };
    // Servers are each other's clients in replication, Sentinel and Cluster.
    let (server_cert, server_key) = sign("dlock-testkit server", vec![ServerAuth, ClientAuth])?;
    let (client_cert, client_key) = sign("dlock-testkit client", vec![ClientAuth])?;
    Ok([authority.pem(), server_cert, server_key, client_cert, client_key])
}
