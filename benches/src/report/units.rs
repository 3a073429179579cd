//! Numbers as people read them.

use thousands::Separable;

/// Whole from 100 up, else three significant digits.
pub fn number(value: f64) -> String {
    let decimals = match value {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}").separate_with_commas()
}

pub fn count(value: usize) -> String {
    value.separate_with_commas()
}

pub fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{} s", number(seconds)),
        1e-3.. => format!("{} ms", number(seconds * 1e3)),
        _ => format!("{} µs", number(seconds * 1e6)),
    }
}

pub fn ratio(value: f64) -> String {
    if value < 0.1 { format!("{value:.3}x") } else { format!("{}x", number(value)) }
}

pub fn percent(share: f64) -> String {
    format!("{}%", number(share * 100.0))
}
