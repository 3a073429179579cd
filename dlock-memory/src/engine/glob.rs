//! Redis's key patterns.

/// Whether `pattern`, with its `*`, `?`, `[a-z]`, `[^a]` and `\`, matches all of `text`.
pub(super) fn matches(mut pattern: &[u8], mut text: &[u8]) -> bool {
    // Only the latest star is ever given more to match, which keeps this quadratic at worst.
    let mut after_star: Option<(&[u8], &[u8])> = None;
    loop {
        let step = match (pattern, text) {
            ([], []) => return true,
            ([b'*', rest @ ..], _) => {
                (pattern, after_star) = (rest, Some((rest, text)));
                continue;
            }
            (_, [byte, rest @ ..]) => match_one(pattern, *byte).map(|pattern| (pattern, rest)),
            (_, []) => None,
        };
        (pattern, text) = match (step, after_star) {
            (Some(step), _) => step,
            (None, Some((pattern, [_, rest @ ..]))) => *after_star.insert((pattern, rest)),
            (None, _) => return false,
        };
    }
}

/// The rest of the pattern, if its start matches `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    match pattern {
        [b'?', rest @ ..] => Some(rest),
        [b'[', b'^', class @ ..] => match_class(class, byte, false),
        [b'[', class @ ..] => match_class(class, byte, true),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte).then_some(rest),
        [] => None,
    }
}

fn match_class(mut class: &[u8], byte: u8, wanted: bool) -> Option<&[u8]> {
    let mut is_in = false;
    loop {
        let (low, high, rest) = match class {
            [b']', rest @ ..] | rest @ [] => return (is_in == wanted).then_some(rest),
            [b'\\', one, rest @ ..] => (one, one, rest),
            [from, b'-', to, rest @ ..] => (from.min(to), from.max(to), rest),
            [one, rest @ ..] => (one, one, rest),
        };
        (is_in, class) = (is_in || (*low..=*high).contains(&byte), rest);
    }
}
