//! Just enough RESP2 and RESP3 to find where frames end, since they are forwarded byte for byte.

use std::str;

#[derive(Debug, PartialEq)]
pub(super) enum NoFrame {
    Incomplete,
    NotResp,
}

/// fred sends this one command as a plain line.
const INLINE_HELLO: &[u8] = b"HELLO ";

/// The length of the frame at the start of `bytes`.
pub(super) fn frame_length(bytes: &[u8]) -> Result<usize, NoFrame> {
    if bytes.starts_with(INLINE_HELLO) {
        let end = bytes.iter().position(|&byte| byte == b'\n');
        return end.map(|end| end + 1).ok_or(NoFrame::Incomplete);
    }
    let mut rest = bytes;
    let mut missing: usize = 1;
    while missing > 0 {
        missing = (missing - 1).saturating_add(match next_token(&mut rest)? {
            Token::Aggregate { elements } => elements,
            Token::Text(_) => 0,
        });
    }
    Ok(bytes.len() - rest.len())
}

/// The elements of an array or push, up to the first that is itself an aggregate.
pub(super) fn words(mut frame: &[u8]) -> impl Iterator<Item = &[u8]> {
    let line = frame.starts_with(INLINE_HELLO).then_some(frame.trim_ascii_end());
    let inline = line.into_iter().flat_map(|line| line.split(|&byte| byte == b' '));
    let elements = match next_token(&mut frame) {
        Ok(Token::Aggregate { elements }) => elements,
        _ => 0,
    };
    inline.chain((0..elements).map_while(move |_| match next_token(&mut frame) {
        Ok(Token::Text(text)) => Some(text),
        _ => None,
    }))
}

enum Token<'a> {
    Text(&'a [u8]),
    Aggregate { elements: usize },
}

fn next_token<'a>(rest: &mut &'a [u8]) -> Result<Token<'a>, NoFrame> {
    let (&kind, body) = rest.split_first().ok_or(NoFrame::Incomplete)?;
    if !b"+-:_,#($=!*>~%|".contains(&kind) {
        return Err(NoFrame::NotResp);
    }
    let end = body.windows(2).position(|pair| pair == b"\r\n").ok_or(NoFrame::Incomplete)?;
    let line = &body[..end];
    *rest = &body[end + 2..];
    let size = || {
        let size = str::from_utf8(line).ok().and_then(|digits| digits.parse::<u32>().ok());
        size.map(|size| size as usize).ok_or(NoFrame::NotResp)
    };
    Ok(match kind {
        b'$' | b'*' if line == b"-1" => Token::Text(b""),
        b'$' | b'=' | b'!' => {
            let size = size()?;
            Token::Text(&rest.split_off(..size + 2).ok_or(NoFrame::Incomplete)?[..size])
        }
        b'*' | b'>' | b'~' => Token::Aggregate { elements: size()? },
        b'%' => Token::Aggregate { elements: 2 * size()? },
        // Attributes belong to the value that follows them.
        b'|' => Token::Aggregate { elements: 2 * size()? + 1 },
        _ => Token::Text(line),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_ends_at_its_last_byte_and_no_earlier() {
        let frames: [&[u8]; 5] = [
            b"$-1\r\n",
            b"$4\r\n\r\n\r\n\r\n",
            b"%1\r\n+key\r\n*2\r\n_\r\n,1.5\r\n",
            b"|1\r\n+ttl\r\n:3\r\n#t\r\n",
            b">3\r\n$7\r\nmessage\r\n$1\r\nc\r\n$0\r\n\r\n",
        ];
        for frame in frames {
            assert_eq!(frame_length(&[frame, b"+next\r\n"].concat()), Ok(frame.len()));
            for length in 0..frame.len() {
                assert_eq!(frame_length(&frame[..length]), Err(NoFrame::Incomplete));
            }
        }
    }

    #[test]
    fn inline_commands_and_tls_are_not_resp() {
        assert_eq!(frame_length(b"PING\r\n"), Err(NoFrame::NotResp));
        assert_eq!(frame_length(b"\x16\x03\x01"), Err(NoFrame::NotResp));
    }
}
