//! Numbers and times spelt as Go spells them, since the MAC covers their spelling.

use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime, SecondsFormat, Timelike};

/// The form that is encrypted and hashed: the fewest digits that read back the same, and no
/// exponent.
pub fn hashed_float(value: f64) -> String {
    match value {
        f64::INFINITY => "+Inf".into(),
        f64::NEG_INFINITY => "-Inf".into(),
        _ => value.to_string(),
    }
}

pub fn yaml_float(value: f64) -> String {
    match value {
        f64::INFINITY => ".inf".into(),
        f64::NEG_INFINITY => "-.inf".into(),
        _ if value.is_nan() => ".nan".into(),
        _ => match scientific(value) {
            (_, -4..6) => value.to_string(),
            (digits, exponent) => format!("{digits}e{exponent:+03}"),
        },
    }
}

/// JSON has no infinity and no NaN.
pub fn json_float(value: f64) -> Option<String> {
    value.is_finite().then(|| match scientific(value) {
        (_, -6..21) => value.to_string(),
        (digits, exponent) => format!("{digits}e{exponent:+}"),
    })
}

fn scientific(finite: f64) -> (String, i32) {
    let text = format!("{finite:e}");
    let (digits, exponent) = text.split_once('e').expect("this format has an exponent");
    (
        digits.to_owned(),
        exponent.parse().expect("an exponent is a small number"),
    )
}

/// A YAML timestamp in RFC 3339 without trailing zeros, or nothing for a day or an hour that does
/// not exist.
pub fn time(text: &str) -> Option<String> {
    let time =
        parse_time(&text.to_ascii_uppercase()).filter(|time| time.nanosecond() < 1_000_000_000)?;
    let whole = time.to_rfc3339_opts(SecondsFormat::Secs, true);
    let (clock, zone) = whole.split_at_checked("0000-00-00T00:00:00".len())?;
    let fraction = format!(".{:09}", time.nanosecond());
    Some(format!(
        "{clock}{}{zone}",
        fraction.trim_end_matches('0').trim_end_matches('.')
    ))
}

fn parse_time(text: &str) -> Option<DateTime<FixedOffset>> {
    let zoned = DateTime::parse_from_str(&text.replace('Z', "+00:00"), "%Y-%m-%dT%H:%M:%S%.f%:z");
    zoned.ok().or_else(|| {
        let day = || NaiveDate::parse_from_str(text, "%Y-%m-%d").map(NaiveDateTime::from);
        let local = NaiveDateTime::parse_from_str(text, "%Y-%m-%d %H:%M:%S%.f")
            .or_else(|_| day())
            .ok()?;
        Some(local.and_utc().fixed_offset())
    })
}
