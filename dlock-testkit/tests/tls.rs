//! Real handshakes with the generated certificates.

use dlock_testkit::{
    Certificates, Deployment, Options, Result, Server, Topology,
    redis::{self, ClientTlsConfig, RedisResult, TlsCertificates},
};

fn ping(url: &str, trusted: &Certificates, identity: Option<&Certificates>) -> RedisResult<String> {
    #[allow(deprecated, reason = "ring builds quickly, and these tests keep no secrets")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client_tls = identity.map(|identity| ClientTlsConfig {
        client_cert: identity.client_cert.bytes().to_vec(),
        client_key: identity.client_key.bytes().to_vec(),
    });
    let tls = TlsCertificates { client_tls, root_cert: Some(trusted.ca.bytes().to_vec()) };
    redis::cmd("PING").query(&mut redis::Client::build_with_tls(url, tls)?.get_connection()?)
}

#[test]
fn a_tls_server_serves_only_clients_that_trust_its_authority() -> Result<()> {
    let certificates = Certificates::generate()?;
    let server = Server::builder().tls(&certificates).start()?;
    assert_eq!(ping(&server.url(), &certificates, None)?, "PONG");
    assert!(ping(&server.url(), &Certificates::generate()?, None).is_err());
    let mut plain = redis::Client::open(("127.0.0.1", server.port()))?;
    assert!(redis::cmd("PING").exec(&mut plain).is_err());
    Ok(())
}

#[test]
fn mutual_tls_needs_the_client_certificate() -> Result<()> {
    let certificates = Certificates::generate()?;
    let server = Server::builder().mutual_tls(&certificates).start()?;
    assert_eq!(ping(&server.url(), &certificates, Some(&certificates))?, "PONG");
    assert!(ping(&server.url(), &certificates, None).is_err());
    Ok(())
}

#[test]
fn sentinel_and_cluster_run_on_tls_through_proxies() -> Result<()> {
    let certificates = Certificates::generate()?;
    let options = Options::default().proxied().server(Server::builder().mutual_tls(&certificates));
    for topology in [Topology::Sentinel, Topology::Cluster] {
        let deployment = Deployment::start_with(topology, &options)?;
        assert!(deployment.urls()[0].starts_with(&format!("rediss-{topology}://")));
        for proxy in deployment.proxies() {
            let url = format!("rediss://127.0.0.1:{}", proxy.port());
            assert_eq!(ping(&url, &certificates, Some(&certificates))?, "PONG");
        }
    }
    Ok(())
}
