//! The part of Redis's Lua library `struct` that dlock's scripts use: little-endian `d`, `H` and
//! `B`, and strings as `cN`.

use mlua::{Error, FromLua, Lua, LuaString, MultiValue, Result, Value};

#[derive(Clone, Copy)]
enum Field {
    Double,
    Unsigned {
        bytes: usize,
    },
    /// A length of 0 packs the whole string.
    Text {
        bytes: usize,
    },
}

fn fields(format: &[u8]) -> Result<Vec<Field>> {
    let (mut fields, mut letters) = (Vec::with_capacity(format.len()), format.iter().peekable());
    letters.next_if_eq(&&b'<');
    while let Some(letter) = letters.next() {
        fields.push(match letter {
            b'd' => Field::Double,
            b'H' => Field::Unsigned { bytes: 2 },
            b'B' => Field::Unsigned { bytes: 1 },
            b'c' => {
                let digits = std::iter::from_fn(|| letters.next_if(|it| it.is_ascii_digit()));
                let length = digits.map(|digit| usize::from(digit - b'0'));
                let bytes = length.reduce(|high, low| high.saturating_mul(10).saturating_add(low));
                Field::Text { bytes: bytes.unwrap_or(1) }
            }
            other => {
                return Err(Error::runtime(format!(
                    "struct has no option '{}' here",
                    other.escape_ascii()
                )));
            }
        });
    }
    Ok(fields)
}

pub(super) fn pack(lua: &Lua, (format, values): (LuaString, MultiValue)) -> Result<LuaString> {
    let (mut packed, mut values) = (Vec::with_capacity(128), values.into_iter());
    for field in fields(&format.as_bytes())? {
        let value = values.next().unwrap_or(Value::Nil);
        match field {
            Field::Double => packed.extend(f64::from_lua(value, lua)?.to_le_bytes()),
            Field::Unsigned { bytes } => {
                packed.extend(&(f64::from_lua(value, lua)? as i64).to_le_bytes()[..bytes]);
            }
            Field::Text { bytes } => {
                let text = LuaString::from_lua(value, lua)?.as_bytes();
                let wanted = if bytes == 0 { Some(&text[..]) } else { text.get(..bytes) };
                packed.extend(wanted.ok_or_else(|| Error::runtime("string too short"))?);
            }
        }
    }
    lua.create_string(packed)
}

/// Gives the values, and then the position after them.
pub(super) fn unpack(
    lua: &Lua,
    (format, data, from): (LuaString, LuaString, Option<usize>),
) -> Result<MultiValue> {
    let (data, mut at) = (data.as_bytes(), from.unwrap_or(1).saturating_sub(1));
    let mut values = MultiValue::new();
    for field in fields(&format.as_bytes())? {
        let length = match field {
            Field::Double => 8,
            Field::Unsigned { bytes } | Field::Text { bytes } => bytes,
        };
        let bytes = data.get(at..).and_then(|rest| rest.get(..length));
        let bytes = bytes.ok_or_else(|| Error::runtime("data string too short"))?;
        let bits = || bytes.iter().rfold(0, |high, low| high << 8 | u64::from(*low));
        values.push_back(match field {
            Field::Double => Value::Number(f64::from_bits(bits())),
            Field::Unsigned { .. } => Value::Number(bits() as f64),
            Field::Text { .. } => Value::String(lua.create_string(bytes)?),
        });
        at += length;
    }
    values.push_back(Value::Number(at as f64 + 1.0));
    Ok(values)
}
