//! The options that name a deployment, and connecting with them.

use std::env::{self, VarError};
use std::future::{Ready, ready};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, iter};

use clap::{Arg, ArgAction, ArgMatches};
use dlock::{Builder, Client, Credentials, ProviderError, Source};

use crate::duration;
use crate::exit::bad_usage;

const DEFAULT_URL: &str = "redis://127.0.0.1";
const DEFAULT_HORIZON: Duration = Duration::from_secs(30);
const HEADING: &str = "Connection";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = HEADING)]
pub struct Connection {
    #[arg(skip)]
    urls: Vec<String>,
    /// Read the password from this file, anew for each connection
    #[arg(long, global = true, env = "DLOCK_PASSWORD_FILE", hide_env_values = true)]
    #[arg(value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// The same for the Sentinels' own password
    #[arg(long, global = true, env = "DLOCK_SENTINEL_PASSWORD_FILE", hide_env_values = true)]
    #[arg(value_name = "FILE")]
    sentinel_password_file: Option<PathBuf>,
    /// Dial TO where a server is announced as FROM; each is HOST or HOST:PORT
    #[arg(long, global = true, env = "DLOCK_MAP_ADDRESS", hide_env_values = true)]
    #[arg(value_name = "FROM=TO", value_delimiter = ',')]
    map_address: Vec<String>,
    /// The start of every key and channel [default: dlock:]
    #[arg(long, global = true, env = "DLOCK_PREFIX", hide_env_values = true)]
    prefix: Option<String>,
    /// Make each lock wait for this many replicas, and fail with fewer
    #[arg(long, global = true, env = "DLOCK_REPLICAS", hide_env_values = true, value_name = "N")]
    pub replicas: Option<u32>,
    /// Vouch that the server never evicts keys
    #[arg(long, global = true, env = "DLOCK_ASSUME_NO_EVICTION", hide_env_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub assume_no_eviction: bool,
    /// Use a server that may evict locks, with two holders whenever it does
    #[arg(long, global = true, env = "DLOCK_ACCEPT_EVICTION", hide_env_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    accept_eviction: bool,
    /// Vouch that a server with no replicas has appendfsync always, so a restart needs no pause
    #[arg(long, global = true, env = "DLOCK_ASSUME_FSYNC_ALWAYS", hide_env_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    assume_fsync_always: bool,
    /// The longest that a lock is trusted with no contact; the same for all clients [default: 30s]
    #[arg(
        long = "horizon",
        global = true,
        env = "DLOCK_HORIZON",
        hide_env_values = true,
        value_name = "DURATION"
    )]
    #[arg(value_parser = duration::parse)]
    given_horizon: Option<Duration>,
    /// The option's, or else the URL's.
    #[arg(skip)]
    pub horizon: Duration,
    /// How long to try to reach the server [default: 3s]
    #[arg(
        long,
        global = true,
        env = "DLOCK_CONNECT_TIMEOUT",
        hide_env_values = true,
        value_name = "DURATION"
    )]
    #[arg(value_parser = duration::parse)]
    connect_timeout: Option<Duration>,
    /// Trust the authorities or the server's own certificate in this PEM file, and no others
    #[arg(long, global = true, env = "DLOCK_CACERT", hide_env_values = true, value_name = "FILE")]
    cacert: Option<PathBuf>,
    /// Present the client certificate in this PEM file
    #[arg(long, global = true, env = "DLOCK_CERT", hide_env_values = true, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// The PEM file with its key [default: that of --cert]
    #[arg(long, global = true, env = "DLOCK_KEY", hide_env_values = true, value_name = "FILE")]
    key: Option<PathBuf>,
}

/// Adds `--url` at every level. As a global option it would lose those of a quorum's URLs that
/// come before the subcommand, when others come after it.
pub fn accept_urls(command: clap::Command) -> clap::Command {
    let url = Arg::new("url").long("url").value_name("URL").action(ArgAction::Append);
    let help =
        format!("The deployment; repeat it for a quorum [default: $DLOCK_URL, or {DEFAULT_URL}]");
    command.arg(url.help(help).help_heading(HEADING).display_order(0)).mut_subcommands(accept_urls)
}

impl Connection {
    pub fn take_urls(&mut self, matches: &ArgMatches) {
        let levels = iter::successors(Some(matches), |level| Some(level.subcommand()?.1));
        self.urls = levels.filter_map(|level| level.get_many("url")).flatten().cloned().collect();
        // A bad URL is reported on connecting, which not every subcommand does.
        let in_url = self.urls().ok().and_then(|urls| Source::from(urls.first()?).horizon());
        self.horizon = self.given_horizon.or(in_url).unwrap_or(DEFAULT_HORIZON);
    }

    pub async fn connect(&self) -> anyhow::Result<Client> {
        Ok(self.builder()?.connect().await?)
    }

    pub fn builder(&self) -> anyhow::Result<Builder> {
        let mut builder = match &self.urls()?[..] {
            [url] => dlock::builder(url),
            urls => dlock::quorum(urls),
        };
        builder = builder.horizon(self.horizon);
        if self.assume_fsync_always {
            builder = builder.assume_fsync_always();
        }
        if let Some(password) = variable("DLOCK_PASSWORD")?.filter(|it| !it.is_empty()) {
            builder = builder.password(password);
        }
        if let Some(password) = variable("DLOCK_SENTINEL_PASSWORD")?.filter(|it| !it.is_empty()) {
            builder = builder.sentinel_password(password);
        }
        if let Some(path) = &self.password_file {
            builder = builder.credentials(password_from("--password-file", path)?);
        }
        if let Some(path) = &self.sentinel_password_file {
            builder =
                builder.sentinel_credentials(password_from("--sentinel-password-file", path)?);
        }
        for pair in &self.map_address {
            let pair = pair.split_once('=');
            let (from, to) = pair.ok_or_else(|| bad_usage("--map-address takes FROM=TO"))?;
            builder = builder.map_address(from, to);
        }
        if self.accept_eviction {
            builder = builder.accept_eviction();
        }
        if let Some(prefix) = &self.prefix {
            // A host where the variable is not set would use other keys, and exclude nobody.
            if prefix.is_empty() && variable("DLOCK_PREFIX")?.is_some_and(|it| it.is_empty()) {
                return Err(bad_usage(
                    "DLOCK_PREFIX is empty; unset it, or say --prefix '' for none",
                ));
            }
            builder = builder.prefix(prefix);
        }
        if let Some(replicas) = self.replicas {
            builder = builder.replicas(replicas);
        }
        if self.assume_no_eviction {
            builder = builder.assume_no_eviction();
        }
        if let Some(timeout) = self.connect_timeout {
            builder = builder.connect_timeout(timeout);
        }
        if let Some(authorities) = &self.cacert {
            builder = builder.tls_root_ca(read("--cacert", authorities)?);
        }
        match (&self.cert, &self.key) {
            (None, None) => Ok(builder),
            (None, Some(_)) => Err(bad_usage("--key needs --cert")),
            (Some(cert), key) => Ok(builder
                .tls_identity(read("--cert", cert)?, read("--key", key.as_ref().unwrap_or(cert))?)),
        }
    }

    /// Tells this deployment and prefix from most others.
    pub fn fingerprint(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.urls().ok(), &self.prefix))
    }

    /// An empty URL is an error: falling back on this host's own server would exclude nobody.
    fn urls(&self) -> anyhow::Result<Vec<String>> {
        let (origin, lists) = match &self.urls[..] {
            [] => ("DLOCK_URL", vec![variable("DLOCK_URL")?.unwrap_or(DEFAULT_URL.into())]),
            urls => ("--url", urls.to_vec()),
        };
        if lists.iter().any(|list| list.trim().is_empty()) {
            return Err(bad_usage(format!("{origin} is empty")));
        }
        Ok(lists.iter().flat_map(|list| list.split_whitespace()).map(String::from).collect())
    }
}

/// Rewrites the builder methods that the library's errors advise as this command's options.
pub fn name_options(message: &str) -> String {
    message
        .replace(".assume_no_eviction()", "--assume-no-eviction")
        .replace(".accept_eviction()", "--accept-eviction")
        .replace(".allow_two_holders()", "--allow-two-holders")
        .replace(".tls_root_ca(..)", "--cacert")
        .replace(".replicas(n)", "--replicas N")
        .replace(".replicas(0)", "--replicas 0")
}

fn variable(name: &str) -> anyhow::Result<Option<String>> {
    match env::var(name) {
        Err(VarError::NotUnicode(_)) => Err(bad_usage(format!("{name} is not UTF-8"))),
        value => Ok(value.ok()),
    }
}

/// Reads the file once now as well, so that a wrong path is bad usage and not an outage.
fn password_from(
    option: &'static str,
    path: &Path,
) -> anyhow::Result<impl Fn() -> Ready<Result<Credentials, ProviderError>> + use<>> {
    let path = path.to_owned();
    let password = move || -> anyhow::Result<Credentials> {
        let bytes = read(option, &path)?;
        match str::from_utf8(&bytes).map(|text| text.trim_end_matches(['\r', '\n'])) {
            Ok("") | Err(_) => Err(bad_usage(format!("{option} is empty, or not UTF-8"))),
            Ok(password) => Ok(Credentials::password(password)),
        }
    };
    password()?;
    Ok(move || ready(password().map_err(Into::into)))
}

fn read(option: &str, path: &Path) -> anyhow::Result<Vec<u8>> {
    fs::read(path).map_err(|error| bad_usage(format!("{option} {}: {error}", path.display())))
}
