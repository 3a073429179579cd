//! How a URL names a deployment.

use percent_encoding::percent_decode_str;
use url::Url;

use super::{Address, Credentials, Discovery, Endpoint, Target};
use crate::{Error, Result};

const DEFAULT_PORT: u16 = 6379;
const DEFAULT_SENTINEL_PORT: u16 = 26379;

impl Target {
    /// Reads a URL. Errors never quote it, since any part of a mistyped URL may be the password.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let text = if text.contains(":/") { text.into() } else { format!("redis://{text}") };
        let url = Url::parse(&text).map_err(|cause| bad_url(&cause.to_string()))?;
        let scheme = url.scheme().replacen("valkey", "redis", 1);
        let (transport, kind) = scheme.split_once(['-', '+']).unwrap_or((&scheme, ""));
        let is_unix = matches!((transport, kind), ("unix", "") | ("redis", "unix"));
        let mut discovery = match (transport, kind) {
            _ if is_unix => Discovery::Direct,
            ("redis" | "rediss", "") => Discovery::Direct,
            ("redis" | "rediss", "cluster") => Discovery::Cluster,
            ("redis" | "rediss", "sentinel") => {
                Discovery::Sentinel { service: String::new(), credentials: Credentials::default() }
            }
            _ => {
                return Err(Error::bad_input(
                    "the URL must start with redis://, rediss://, redis+unix://, \
                     redis[s]-cluster:// or redis[s]-sentinel://, or the same with valkey",
                ));
            }
        };
        let port = if kind == "sentinel" { DEFAULT_SENTINEL_PORT } else { DEFAULT_PORT };
        if url.fragment().is_some() {
            return Err(bad_url("it has a #"));
        }
        let (address, database) = match url.host_str() {
            _ if is_unix => (Address::Unix(decode(url.path())?.into()), ""),
            Some(host) if !host.is_empty() => {
                (Address::tcp(host, url.port().unwrap_or(port)), url.path().trim_matches('/'))
            }
            _ => return Err(bad_url("it has no host")),
        };
        let decode_some = |text: &str| (!text.is_empty()).then(|| decode(text)).transpose();
        let mut endpoint = Endpoint {
            address,
            credentials: Credentials {
                username: decode_some(url.username())?,
                password: decode_some(url.password().unwrap_or_default())?,
            },
            database: if database.is_empty() { 0 } else { parse_database(database)? },
            tls: transport == "rediss",
        };
        let mut more_seeds = Vec::new();
        for (name, value) in url.query_pairs() {
            let value = value.into_owned();
            match (&*name, &mut discovery) {
                ("db", _) => endpoint.database = parse_database(&value)?,
                ("user" | "username", _) => endpoint.credentials.username = Some(value),
                ("pass" | "password", _) => endpoint.credentials.password = Some(value),
                // Common in URLs written for redis-rs. dlock always speaks RESP3.
                ("protocol", _) => {}
                ("node", _) if value.contains(['@', '/']) => {
                    return Err(bad_url("a node is HOST or HOST:PORT, with no scheme or login"));
                }
                ("node", Discovery::Cluster | Discovery::Sentinel { .. }) => {
                    more_seeds.push(Address::parse(&value).unwrap_or(Address::tcp(&value, port)));
                }
                ("sentinelServiceName", Discovery::Sentinel { service, .. }) => *service = value,
                ("sentinelUsername", Discovery::Sentinel { credentials, .. }) => {
                    credentials.username = Some(value);
                }
                ("sentinelPassword", Discovery::Sentinel { credentials, .. }) => {
                    credentials.password = Some(value);
                }
                _ => {
                    return Err(bad_url(
                        "it has a parameter that its scheme does not take. Known are db, username \
                         and password; node for Cluster and Sentinel; sentinelServiceName, \
                         sentinelUsername and sentinelPassword for Sentinel",
                    ));
                }
            }
        }
        if matches!(&discovery, Discovery::Sentinel { service, .. } if service.is_empty()) {
            return Err(Error::bad_input("a Sentinel URL needs ?sentinelServiceName=NAME"));
        }
        Ok(Self { endpoint, more_seeds, discovery })
    }
}

fn bad_url(cause: &str) -> Error {
    Error::BadInput(format!(
        "cannot read the URL: {cause}. If a password has any of / ? # %, percent-encode it"
    ))
}

fn decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded.map(Into::into).map_err(|_| bad_url("a percent-encoded part is not UTF-8"))
}

fn parse_database(text: &str) -> Result<u32> {
    text.parse().map_err(|_| bad_url("its database is not a number"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_urls_as_people_type_them() {
        for (text, address, tls) in [
            ("redis://cache", "cache:6379", false),
            (" localhost:7000\n", "localhost:7000", false),
            ("VALKEYS://[::1]:1/", "[::1]:1", true),
            ("rediss-cluster://a?node=b:2", "a:6379", true),
            ("valkey-sentinel://a?sentinelServiceName=m", "a:26379", false),
            ("redis+unix:///run/my%20redis.sock?db=2", "/run/my redis.sock", false),
        ] {
            let endpoint = Target::parse(text).unwrap().endpoint;
            assert_eq!((endpoint.address.to_string().as_str(), endpoint.tls), (address, tls));
        }
    }

    #[test]
    fn decodes_credentials_and_the_database() {
        let endpoint = Target::parse("redis://app:p%2Fw@d@cache/3").unwrap().endpoint;
        assert_eq!(endpoint.credentials.username.as_deref(), Some("app"));
        assert_eq!(endpoint.credentials.password.as_deref(), Some("p/w@d"));
        assert_eq!(endpoint.database, 3);
        assert!(!format!("{endpoint:?}").contains("p/w"));
    }

    #[test]
    fn a_mistyped_url_is_an_error_that_does_not_quote_it() {
        for text in [
            "redis://:hunter/2@cache",
            "redis://app:12/hunter@cache",
            "redis://app:12?hunter@cache",
            "redis://app:12#hunter@cache",
            "hunter://cache",
            "redis-sentinel://:hunter@cache",
            "redis-cluster://a?node=redis://:hunter@b:6379",
            "redis-cluster://a?node=app:hunter@b",
            "",
        ] {
            let error = Target::parse(text).unwrap_err();
            assert!(matches!(error, Error::BadInput(_)), "{text}");
            assert!(!error.to_string().contains("hunter"), "{error}");
        }
    }
}
