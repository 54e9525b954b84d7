//! Five-field crontab schedules. The `cron` crate wants seconds, numbers weekdays from 1 and joins
//! the two day fields with "and"; this is the only place that knows.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{NaiveDateTime, TimeDelta, TimeZone};
use chrono_tz::Tz;

use kedge_base::Time;

#[derive(Debug, Clone)]
pub struct Schedule {
    /// Fires when any of these does.
    alternatives: Vec<cron::Schedule>,
    zone: Tz,
}

#[derive(Debug, Clone)]
pub struct Window {
    pub start: Schedule,
    pub duration: Duration,
}

impl Schedule {
    pub fn parse(text: &str, zone: Tz) -> Result<Self, String> {
        let [minute, hour, day, month, weekday] = text.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return Err(
                "expected five fields: minute, hour, day of month, month and weekday".into(),
            );
        };
        let malformed = || format!("`{text}` has a field that is malformed or out of range");
        if ![minute, hour, day, month].into_iter().all(is_one_field) {
            return Err(malformed());
        }
        let weekdays =
            weekdays(weekday).ok_or_else(|| format!("`{weekday}` is not a weekday from 0 to 7"))?;
        let day_fields = if day.starts_with('*') || weekday.starts_with('*') {
            vec![(day, weekdays.as_str())]
        } else {
            vec![(day, "*"), ("*", weekdays.as_str())]
        };
        let alternatives = day_fields
            .into_iter()
            .map(|(day, weekdays)| format!("0 {minute} {hour} {day} {month} {weekdays}").parse())
            .collect::<Result<_, _>>()
            .map_err(|_| malformed())?;
        let schedule = Self { alternatives, zone };
        match schedule.next_after(Time::UNIX_EPOCH) {
            Some(_) => Ok(schedule),
            None => Err(format!("`{text}` names a date that never comes")),
        }
    }

    /// As in crontab, a time that the clocks repeat fires once, and one that they skip fires when
    /// they land.
    pub fn next_after(&self, time: Time) -> Option<Time> {
        let wall = time.with_timezone(&self.zone).naive_local().and_utc();
        let next = |schedule: &cron::Schedule| {
            schedule
                .after(&wall)
                .filter_map(|wall| self.instant(wall.naive_utc()))
                .find(|instant| *instant > time)
        };
        self.alternatives.iter().filter_map(next).min()
    }

    fn instant(&self, wall: NaiveDateTime) -> Option<Time> {
        let mut later = (0..=24 * 60).map(|minutes| wall + TimeDelta::minutes(minutes));
        later
            .find_map(|wall| self.zone.from_local_datetime(&wall).earliest())
            .map(|local| local.to_utc())
    }
}

impl Window {
    pub fn is_open(&self, now: Time) -> bool {
        self.start
            .next_after(now - self.duration)
            .is_some_and(|start| start <= now)
    }

    pub fn next_opening(&self, now: Time) -> Option<String> {
        let opening = self.start.next_after(now)?.with_timezone(&self.start.zone);
        Some(opening.format("%a %Y-%m-%d %H:%M %Z").to_string())
    }
}

/// The crate needs no space between two fields and allows one within a field, so it would read
/// `7*` as two, and `0 -5` as one.
fn is_one_field(field: &str) -> bool {
    let is_all = |text: &str, is_wanted: fn(&u8) -> bool| {
        !text.is_empty() && text.as_bytes().iter().all(is_wanted)
    };
    let is_number = |text: &str| is_all(text, u8::is_ascii_digit);
    field.split(',').all(|part| {
        let (range, step) = part.split_once('/').unwrap_or((part, "1"));
        let mut ends = range.splitn(2, '-');
        is_number(step)
            && (["*", "?"].contains(&range)
                || ends.all(|end| is_number(end) || is_all(end, u8::is_ascii_alphabetic)))
    })
}

/// Spells crontab's weekdays out by name, on which both conventions agree.
fn weekdays(field: &str) -> Option<String> {
    const NAMES: [&str; 7] = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"];
    let number = |word: &str| {
        let named = NAMES.iter().position(|name| {
            word.get(..3)
                .is_some_and(|start| start.eq_ignore_ascii_case(name))
        });
        named.or_else(|| word.parse().ok().filter(|day| *day <= 7))
    };
    let mut days = BTreeSet::new();
    for part in field.split(',') {
        let (range, step) = match part.split_once('/') {
            Some((range, step)) => (
                range,
                Some(step.parse::<usize>().ok().filter(|step| *step > 0)?),
            ),
            None => (part, None),
        };
        let (first, last) = match range.split_once('-') {
            Some((first, last)) => (number(first)?, number(last)?),
            None if range == "*" => (0, 7),
            None => (
                number(range)?,
                if step.is_some() { 7 } else { number(range)? },
            ),
        };
        let last = if last == 0 && first > 0 { 7 } else { last };
        (first <= last).then(|| {
            days.extend(
                (first..=last)
                    .step_by(step.unwrap_or(1))
                    .map(|day| NAMES[day % 7]),
            )
        })?;
    }
    Some(Vec::from_iter(days).join(","))
}
