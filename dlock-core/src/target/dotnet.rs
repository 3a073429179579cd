//! The connection strings of StackExchange.Redis, which Azure's console shows.

use super::url::{DEFAULT_PORT, DEFAULT_SENTINEL_PORT};
use super::{Address, Credentials, Discovery, Endpoint, Target};
use crate::{Error, Result};

const DEFAULT_TLS_PORT: u16 = 6380;
const READ: [&str; 5] = ["password", "user", "ssl", "defaultdatabase", "servicename"];
/// These tune that client, and say nothing about the server.
const IGNORED: [&str; 11] = [
    "abortconnect",
    "allowadmin",
    "asynctimeout",
    "connectretry",
    "connecttimeout",
    "keepalive",
    "name",
    "protocol",
    "resolvedns",
    "sslprotocols",
    "synctimeout",
];

fn option(part: &str) -> Option<(String, &str)> {
    let (name, value) = part.split_once('=')?;
    let name = name.trim().to_lowercase();
    (READ.contains(&&*name) || IGNORED.contains(&&*name)).then(|| (name, value.trim()))
}

pub(super) fn is_one(text: &str) -> bool {
    let before_any_url_part = text.split(['/', '?']).next().unwrap_or_default();
    before_any_url_part.split(',').any(|part| option(part).is_some())
}

pub(super) fn parse(text: &str) -> Result<Target> {
    let parts: Vec<_> = text.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
    // A host after the options cannot be told from the rest of a password that has a comma.
    let (hosts, options) = parts.split_at(parts.iter().take_while(|it| !it.contains('=')).count());
    let (mut credentials, mut database, mut tls) = (Credentials::default(), 0, false);
    let mut service = None;
    for part in options {
        let (name, value) = option(part).ok_or_else(|| bad("it has an unknown option"))?;
        match &*name {
            "password" => credentials.password = Some(value.into()),
            "user" => credentials.username = Some(value.into()),
            "ssl" => tls = value.to_lowercase().parse().map_err(|_| bad("ssl is not a boolean"))?,
            "defaultdatabase" => {
                database = value.parse().map_err(|_| bad("its database is not a number"))?;
            }
            "servicename" if value.contains('=') => return Err(bad("it lacks a comma")),
            "servicename" => service = Some(value.into()),
            _ => {}
        }
    }
    let (discovery, port) = match service {
        Some(service) => {
            let credentials = credentials.clone();
            (Discovery::Sentinel { service, credentials }, DEFAULT_SENTINEL_PORT)
        }
        None if hosts.len() > 1 => {
            return Err(bad("several hosts may be a Cluster or a primary and its replicas"));
        }
        None => (Discovery::Direct, if tls { DEFAULT_TLS_PORT } else { DEFAULT_PORT }),
    };
    let seeds: Option<Vec<_>> = hosts.iter().map(|host| Address::typed(host, port)).collect();
    let mut seeds = seeds.unwrap_or_default().into_iter();
    let address = seeds.next().ok_or_else(|| bad("it does not start with HOST or HOST:PORT"))?;
    let endpoint = Endpoint { address, credentials, database, tls };
    Ok(Target { endpoint, more_seeds: seeds.collect(), discovery })
}

fn bad(cause: &str) -> Error {
    Error::bad_input(format!(
        "cannot read the .NET connection string: {cause}. Write it as a URL: \
         redis://:PASSWORD@HOST:PORT, or rediss:// for ssl=True"
    ))
}
