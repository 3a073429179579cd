//! The settings that a URL can carry.

use std::time::Duration;

use super::url::bad_url;
use crate::{Result, Settings};

/// What a URL says beyond where the servers are and how to log in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct UrlOptions {
    /// `?replicas=N`
    pub replicas: Option<u32>,
    /// `?horizon=45s`
    pub horizon: Option<Duration>,
    /// `?assume_no_eviction`
    pub assume_no_eviction: bool,
    /// `?accept_eviction`
    pub accept_eviction: bool,
    /// `?assume_fsync_always`
    pub assume_fsync_always: bool,
    /// `#insecure` or `?ssl_cert_reqs=none`
    pub tls_insecure: bool,
}

impl UrlOptions {
    /// Takes in a parameter, and returns false if it is not a setting.
    pub(super) fn take(&mut self, name: &str, value: &str) -> Result<bool> {
        let value = value.to_lowercase();
        let bad = |expected: &str| bad_url(&format!("{name} must be {expected}"));
        let flag = || match &*value {
            "" | "true" | "1" | "yes" | "on" => Ok(true),
            "false" | "0" | "no" | "off" => Ok(false),
            _ => Err(bad("true or false, or stand alone")),
        };
        match name {
            "replicas" => self.replicas = Some(value.parse().map_err(|_| bad("a number"))?),
            "horizon" => {
                let seconds = value.parse().map(Duration::from_secs);
                let horizon = seconds.or_else(|_| humantime::parse_duration(&value));
                self.horizon = Some(horizon.map_err(|_| bad("a duration, such as 45s or 2m"))?);
            }
            "assume_no_eviction" => self.assume_no_eviction = flag()?,
            "accept_eviction" => self.accept_eviction = flag()?,
            "assume_fsync_always" => self.assume_fsync_always = flag()?,
            "ssl_cert_reqs" => match value.trim_start_matches("cert_") {
                "none" => self.tls_insecure = true,
                "required" | "optional" => self.tls_insecure = false,
                _ => return Err(bad("none or required")),
            },
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Adds these to `settings`, whose number of replicas stays if it has one.
    pub fn apply_to(&self, settings: &mut Settings) {
        settings.replicas = settings.replicas.or(self.replicas);
        settings.horizon = self.horizon.unwrap_or(settings.horizon);
        settings.assume_no_eviction |= self.assume_no_eviction;
        settings.accept_eviction |= self.accept_eviction;
        settings.assume_fsync_always |= self.assume_fsync_always;
    }
}
