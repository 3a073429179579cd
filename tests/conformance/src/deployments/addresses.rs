//! Which certificates are trusted under which names, mapped addresses, and keepalive.

use std::fs;

use dlock::Builder;
use dlock_testkit::{Certificates, Proxy, ServerBuilder};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        &[Topology::Sentinel, Topology::Cluster] => [
            an_announced_ip_is_verified_against_the_host_in_the_url,
            an_announced_address_is_dialed_where_it_is_mapped,
        ],
        SINGLE => [
            exactly_a_self_signed_certificate_is_trusted_until_it_expires,
            the_url_can_ask_not_to_verify,
            idle_connections_have_tcp_keepalive,
        ],
    ]
}

/// As `openssl req -x509` makes it: an authority, with no name that webpki reads.
fn self_signed(last_year: i32) -> Result<CertifiedIssuer<'static, KeyPair>> {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "cache");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    Ok(CertifiedIssuer::self_signed(parameters, KeyPair::generate()?)?)
}

/// The files last as long as the directory.
fn presenting(
    certificate: &str,
    key: &KeyPair,
    authority: &str,
) -> Result<(ServerBuilder, TempDir)> {
    let (mut server, directory) =
        (Server::builder().tls(&Certificates::generate()?), TempDir::new()?);
    let key = key.serialize_pem();
    for (setting, pem) in [("cert", certificate), ("key", &key), ("ca-cert", authority)] {
        let path = directory.path().join(setting);
        fs::write(&path, pem)?;
        server = server.config(&format!("tls-{setting}-file"), format!("{path:?}"));
    }
    Ok((server, directory))
}

/// Takes enough names to reach every primary of a Cluster.
async fn locks_everywhere(builder: Builder) -> Result<()> {
    let locks = builder.connect().await?;
    for name in 0..12 {
        locks.mutex(name.to_string()).lock().await?.release().await?;
    }
    Ok(())
}

async fn is_untrusted(builder: Builder) -> bool {
    matches!(builder.connect().await, Err(error) if error.to_string().contains("TLS failed"))
}

async fn an_announced_ip_is_verified_against_the_host_in_the_url(cx: Context) -> Result<()> {
    let (authority, key) = (self_signed(4000)?, KeyPair::generate()?);
    let certificate = CertificateParams::new(["localhost".into()])?.signed_by(&key, &authority)?;
    let (server, _files) = presenting(&certificate.pem(), &key, &authority.pem())?;
    let cx = cx.with_own_servers(&Options::default().failure_timeout(PATIENCE).server(server))?;
    assert!(is_untrusted(cx.builder().tls_root_ca(authority.pem())).await);
    let by_name = cx.builder_for(cx.urls()[0].replace("127.0.0.1", "localhost"));
    locks_everywhere(by_name.tls_root_ca(authority.pem())).await
}

async fn an_announced_address_is_dialed_where_it_is_mapped(cx: Context) -> Result<()> {
    let (mut builder, mut forwards) = (cx.builder(), Vec::new());
    let address = |port| format!("127.0.0.1:{port}");
    for primary in cx.deployment().primaries()? {
        let forward = Proxy::start(primary.port())?;
        builder = builder.map_address(address(primary.port()), address(forward.port()));
        forwards.push(forward);
    }
    locks_everywhere(builder).await?;
    assert!(forwards.iter().all(|forward| forward.script_calls() > 0));
    Ok(())
}

async fn exactly_a_self_signed_certificate_is_trusted_until_it_expires(cx: Context) -> Result<()> {
    let (own, other, expired) = (self_signed(4000)?, self_signed(4000)?, self_signed(2001)?);
    let (server, _files) = presenting(&own.pem(), own.key(), &own.pem())?;
    let server = server.start()?;
    locks_everywhere(cx.builder_for(server.url()).tls_root_ca(own.pem())).await?;
    assert!(is_untrusted(cx.builder_for(server.url()).tls_root_ca(other.pem())).await);

    let (server, _files) = presenting(&expired.pem(), expired.key(), &expired.pem())?;
    let server = server.start()?;
    assert!(is_untrusted(cx.builder_for(server.url()).tls_root_ca(expired.pem())).await);
    Ok(())
}

async fn the_url_can_ask_not_to_verify(cx: Context) -> Result<()> {
    let server = Server::builder().tls(&Certificates::generate()?).start()?;
    let with = |suffix| cx.builder_for(format!("{}{suffix}", server.url()));
    assert!(is_untrusted(with("?ssl_cert_reqs=required")).await);
    locks_everywhere(with("#insecure")).await?;
    locks_everywhere(with("?ssl_cert_reqs=none")).await
}

async fn idle_connections_have_tcp_keepalive(cx: Context) -> Result<()> {
    const KEEPALIVE_TIMER: &str = "02:";
    let cx = cx.with_own_servers(&Options::default())?;
    if !cfg!(target_os = "linux") {
        return Ok(());
    }
    let (_locks, port) = (cx.connect().await?, format!(":{:04X}", cx.server().port()));
    eventually("a connection has the timer", async || {
        Ok(fs::read_to_string("/proc/net/tcp")?.lines().any(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            fields[2].ends_with(&port) && fields[5].starts_with(KEEPALIVE_TIMER)
        }))
    })
    .await
}
