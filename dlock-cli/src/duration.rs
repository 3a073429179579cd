//! Durations as people type and read them.

use std::time::Duration;

/// Reads a number of seconds, as flock does, or numbers with units.
pub fn parse(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim();
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) if text.starts_with('.') => humantime::parse_duration(&format!("0{text}")).ok(),
        // The parser would take 5M for five months.
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    };
    duration.ok_or("expected seconds, or a duration such as 500ms, 90s, 2m or 1h30m")
}

/// The same for the length of a hold, which is checked before the lock is waited for.
pub fn parse_hold_time(text: &str) -> Result<Duration, String> {
    let (time, allowed) = (parse(text)?, dlock::limits::LEASE);
    let [least, most] = [allowed.start(), allowed.end()].map(|it| brief(*it));
    allowed.contains(&time).then_some(time).ok_or(format!("expected {least} to {most}"))
}

/// At most two units, to fit a table's column.
pub fn brief(duration: Duration) -> String {
    match duration.as_secs() {
        0..10 => format!("{:.1}s", duration.as_secs_f64()),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86400, seconds / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_people_type() {
        let typed = ["0", "90", "1.5", ".2", "90s", "2m", "2M", " 2 min", "1.5h", ".5s", "1h30m"];
        let millis = [0., 90e3, 1500., 200., 90e3, 120e3, 120e3, 120e3, 5400e3, 500., 5400e3];
        assert_eq!(typed.map(|text| parse(text).unwrap().as_millis() as f64), millis);
    }

    #[test]
    fn refuses_what_is_no_duration() {
        for text in ["", "-1", "-1s", "nan", "inf", "1e99", "soon", "5 parsecs"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn writes_two_units_at_most() {
        let written = [0, 59, 61, 3660, 90000].map(Duration::from_secs).map(brief);
        assert_eq!(written, ["0.0s", "59s", "1m01s", "1h01m", "1d01h"]);
    }
}
