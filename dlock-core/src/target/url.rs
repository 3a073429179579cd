//! How a URL names a deployment.

use percent_encoding::percent_decode_str;
use url::Url;

use super::{Address, Credentials, Discovery, Endpoint, Target, UrlOptions, dotnet};
use crate::{Error, Result};

pub(super) const DEFAULT_PORT: u16 = 6379;
pub(super) const DEFAULT_SENTINEL_PORT: u16 = 26379;
const WRONG_FORM: &str = "it is not of the form redis://:PASSWORD@HOST:PORT";

impl Target {
    /// Reads a URL that carries no settings.
    pub fn parse(text: &str) -> Result<Self> {
        match Self::parse_with_options(text)? {
            (target, options) if options == UrlOptions::default() => Ok(target),
            _ => Err(Error::bad_input("a URL with settings needs Target::parse_with_options")),
        }
    }

    /// Reads a URL or a .NET connection string. Errors never quote it, since any part of a mistyped
    /// one may be the password.
    pub fn parse_with_options(text: &str) -> Result<(Self, UrlOptions)> {
        let (text, mut options) = (text.trim(), UrlOptions::default());
        if dotnet::is_one(text) {
            return Ok((dotnet::parse(text)?, options));
        }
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
        match url.fragment() {
            Some("insecure") => options.tls_insecure = true,
            Some(_) => return Err(bad_url("it has a # that is not #insecure")),
            None => {}
        }
        // The @ of a password that is not in the login would make the rest of it the host.
        let login = decode(&format!("{}:{}", url.username(), url.password().unwrap_or_default()))?;
        if login.to_lowercase().contains("password=") || url.username().contains("%20") {
            return Err(bad_url(WRONG_FORM));
        }
        // What follows a stray sign in a password would otherwise be shown as an address.
        let (address, database) = match url.host_str() {
            _ if is_unix && (url.path().contains("pass=") || url.path().contains("password=")) => {
                return Err(bad_url("its parameters must start with ?"));
            }
            Some(_) if is_unix && url.path().contains('@') => {
                return Err(bad_url("a socket's login goes in ?user=USER&pass=PASSWORD"));
            }
            _ if is_unix => (Address::Unix(decode(url.path())?.into()), ""),
            Some(host) if !host.is_empty() => {
                let address = Address::tcp(host, url.port().unwrap_or(port));
                if !address.is_plausible() {
                    return Err(bad_url(WRONG_FORM));
                }
                (address, url.path().trim_matches('/'))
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
        // Not read as a form, in which the + of a base64 password would be a space.
        for pair in url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let (name, value) = (decode(name)?, decode(value)?);
            match (&*name, &mut discovery) {
                ("db", _) => endpoint.database = parse_database(&value)?,
                ("user" | "username", _) => endpoint.credentials.username = Some(value),
                ("pass" | "password", _) => endpoint.credentials.password = Some(value),
                // Common in URLs written for redis-rs. dlock always speaks RESP3.
                ("protocol", _) => {}
                ("node", Discovery::Cluster | Discovery::Sentinel { .. }) => {
                    more_seeds.push(Address::typed(&value, port).ok_or_else(|| {
                        bad_url("a node is HOST or HOST:PORT, with no scheme or login")
                    })?);
                }
                ("sentinelServiceName", _) if pair.matches('=').count() > 1 => {
                    return Err(bad_url("its parameters must be separated by &"));
                }
                ("sentinelServiceName", Discovery::Sentinel { service, .. }) => *service = value,
                ("sentinelUsername", Discovery::Sentinel { credentials, .. }) => {
                    credentials.username = Some(value);
                }
                ("sentinelPassword", Discovery::Sentinel { credentials, .. }) => {
                    credentials.password = Some(value);
                }
                _ if options.take(&name, &value)? => {}
                _ => {
                    return Err(bad_url(
                        "it has a parameter that its scheme does not take. Known are db, username, \
                         password, replicas, horizon, assume_no_eviction, accept_eviction, \
                         assume_fsync_always and ssl_cert_reqs; node for Cluster and Sentinel; \
                         sentinelServiceName, sentinelUsername and sentinelPassword for Sentinel",
                    ));
                }
            }
        }
        if matches!(&discovery, Discovery::Sentinel { service, .. } if service.is_empty()) {
            return Err(Error::bad_input("a Sentinel URL needs ?sentinelServiceName=NAME"));
        }
        if options.tls_insecure && !endpoint.tls {
            return Err(Error::bad_input("#insecure and ssl_cert_reqs=none need a rediss:// URL"));
        }
        Ok((Self { endpoint, more_seeds, discovery }, options))
    }
}

pub(super) fn bad_url(cause: &str) -> Error {
    Error::bad_input(format!(
        "cannot read the URL: {cause}. If a password has any of / ? # % &, percent-encode it"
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
    fn a_plus_in_a_parameter_is_a_plus() {
        let url = "redis-sentinel://s?sentinelServiceName=m&password=a+b=&sentinelPassword=c+%20d";
        let Target { endpoint, discovery, .. } = Target::parse(url).unwrap();
        assert_eq!(endpoint.credentials.password.as_deref(), Some("a+b="));
        let credentials = Credentials::password("c+ d");
        assert_eq!(discovery, Discovery::Sentinel { service: "m".into(), credentials });
    }

    #[test]
    fn reads_settings() {
        let options = |url: &str| Target::parse_with_options(url).map(|(_, options)| options);
        let all = "rediss://a?replicas=2&horizon=1m&assume_no_eviction&accept_eviction=true\
                   &assume_fsync_always=1#insecure";
        let mut settings = crate::Settings::default();
        options(all).unwrap().apply_to(&mut settings);
        assert_eq!((settings.replicas, settings.horizon.as_secs()), (Some(2), 60));
        assert!(settings.assume_no_eviction && settings.accept_eviction);
        assert!(settings.assume_fsync_always);
        assert_eq!(options("a?accept_eviction=False"), Ok(UrlOptions::default()));
        for bad in ["a?replicas", "a?horizon=soon", "a?accept_eviction=maybe", "a#insecure"] {
            assert!(options(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_dotnet_string_means_the_same_as_its_url() {
        for (text, url) in [
            ("localhost,password=S3cret,abortConnect=False", "redis://:S3cret@localhost"),
            ("a.net:6380,password=b/c+d=,ssl=True", "rediss://:b%2Fc+d=@a.net:6380"),
            ("a, SSL=true, user=u, password=p, defaultDatabase=2", "rediss://u:p@a:6380/2"),
            ("s,t:1,serviceName=m", "redis-sentinel://s?sentinelServiceName=m&node=t:1"),
        ] {
            assert_eq!(Target::parse(text).unwrap(), Target::parse(url).unwrap(), "{text}");
        }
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
