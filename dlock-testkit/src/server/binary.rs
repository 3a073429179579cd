use std::{
    env, fmt,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Error, Result};

/// A Redis or Valkey server program.
#[derive(Clone, Debug)]
pub struct Binary {
    path: PathBuf,
    version: Version,
    is_valkey: bool,
}

impl Binary {
    /// The program that `DLOCK_TEST_SERVER` names, else `redis-server` or `valkey-server` on `PATH`.
    pub fn find() -> Result<Self> {
        let chosen = env::var_os("DLOCK_TEST_SERVER").filter(|path| !path.is_empty());
        let installed = || which::which("redis-server").or_else(|_| which::which("valkey-server"));
        Self::at(chosen.map(PathBuf::from).or_else(|| installed().ok()).ok_or(Error::NoServer)?)
    }

    /// The program at `path`, which is run once to learn its version.
    pub fn at(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let bad = |reason| Error::BadBinary { path: path.clone(), reason };
        let output = Command::new(&path).arg("--version").output();
        let output = output.map_err(|error| bad(error.to_string()))?;
        let banner = String::from_utf8_lossy(&output.stdout);
        let version = Version::in_banner(&banner).ok_or_else(|| {
            let printed = banner.clone() + String::from_utf8_lossy(&output.stderr);
            bad(format!("--version printed {:?}", printed.trim()))
        })?;
        Ok(Self { path, version, is_valkey: !banner.starts_with("Redis") })
    }

    /// Where the program is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its version. Valkey's numbers carry on from Redis 7.2.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether it is Valkey rather than Redis.
    pub fn is_valkey(&self) -> bool {
        self.is_valkey
    }
}

/// Reads like `Redis 7.0.15`.
impl fmt::Display for Binary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let product = if self.is_valkey { "Valkey" } else { "Redis" };
        write!(formatter, "{product} {}", self.version)
    }
}

/// A server's version, ordered from old to new.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The 7 of 7.0.15.
    pub major: u32,
    /// The 0 of 7.0.15.
    pub minor: u32,
    /// The 15 of 7.0.15.
    pub patch: u32,
}

impl Version {
    fn in_banner(banner: &str) -> Option<Self> {
        let version = banner.split_whitespace().find_map(|word| word.strip_prefix("v="))?;
        let mut numbers = version.split(['.', '-']).map_while(|number| number.parse().ok());
        Some(Self { major: numbers.next()?, minor: numbers.next()?, patch: numbers.next()? })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}
