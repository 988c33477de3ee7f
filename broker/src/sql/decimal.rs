//! AMQP's decimals: IEEE 754, with a binary coefficient. Rules compute with them as doubles.

/// Where the parts of a decimal of one size lie.
struct Layout {
    coefficient_bits: u32,
    bias: i32,
    /// How many digits of a double to keep. They always fit the coefficient.
    digits: usize,
}

const fn layout(bytes: usize) -> Layout {
    match bytes {
        4 => Layout { coefficient_bits: 23, bias: 101, digits: 6 },
        8 => Layout { coefficient_bits: 53, bias: 398, digits: 15 },
        _ => Layout { coefficient_bits: 113, bias: 6176, digits: 15 },
    }
}

/// The double that is nearest to a decimal, which is also what its digits give as a literal.
pub(super) fn to_f64<const N: usize>(bytes: [u8; N]) -> f64 {
    let Layout { coefficient_bits, bias, .. } = layout(N);
    let bits = bytes.iter().fold(0, |bits, &byte| bits << 8 | u128::from(byte));
    let low = |count: u32| bits & ((1 << count) - 1);
    let width = 8 * N as u32;
    let (exponent, coefficient) = match low(width - 1) >> (width - 6) {
        0b11110 => return if bytes[0] >> 7 == 1 { f64::NEG_INFINITY } else { f64::INFINITY },
        0b11111 => return f64::NAN,
        // After two set bits the exponent lies lower, and the coefficient begins with an implied 100.
        0b11000.. => {
            let stored = coefficient_bits - 2;
            (low(width - 3) >> stored, 0b100 << stored | low(stored))
        }
        _ => (low(width - 1) >> coefficient_bits, low(coefficient_bits)),
    };
    let sign = if bytes[0] >> 7 == 1 { "-" } else { "" };
    format!("{sign}{coefficient}e{}", exponent as i32 - bias).parse().unwrap_or(f64::NAN)
}

/// None if the number is not finite, or too large or too small for a decimal of this size.
pub(super) fn from_f64<const N: usize>(number: f64) -> Option<[u8; N]> {
    let Layout { coefficient_bits, bias, digits } = layout(N);
    let text = format!("{:.*e}", digits - 1, number.abs());
    let (mantissa, exponent) = text.split_once('e')?;
    let mut coefficient: u128 = mantissa.replace('.', "").parse().ok()?;
    let mut exponent = exponent.parse::<i32>().ok()? - (digits as i32 - 1);
    while exponent < 0 && coefficient.is_multiple_of(10) {
        (coefficient, exponent) = (coefficient / 10, exponent + 1);
    }
    let sign_bit = 8 * N as u32 - 1;
    let exponent = u128::try_from(exponent + bias).ok()?;
    if exponent >> (sign_bit - coefficient_bits - 2) >= 0b11 {
        return None;
    }
    let bits = u128::from(number < 0.0) << sign_bit | exponent << coefficient_bits | coefficient;
    bits.to_be_bytes().last_chunk().copied()
}
