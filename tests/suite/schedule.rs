//! Five-field schedules.

use chrono_tz::Tz;
use kedge_model::Schedule;

fn firings(text: &str, after: &str) -> Vec<String> {
    let schedule = Schedule::parse(text, chrono_tz::Europe::Paris).unwrap();
    let firings = std::iter::successors(after.parse().ok(), |time| schedule.next_after(*time));
    firings
        .skip(1)
        .take(3)
        .map(|time| time.format("%a %m-%d %H:%M").to_string())
        .collect()
}

#[test]
fn weekdays_and_day_fields_mean_what_they_do_in_crontab() {
    let friday = "2027-01-01T12:00:00Z";
    assert_eq!(
        firings("0 2 * * 6", friday),
        ["Sat 01-02 01:00", "Sat 01-09 01:00", "Sat 01-16 01:00"]
    );
    assert_eq!(firings("0 2 * * 0", friday), firings("0 2 * * 7", friday));
    assert_eq!(
        firings("0 2 * * Sat-Sun", friday),
        ["Sat 01-02 01:00", "Sun 01-03 01:00", "Sat 01-09 01:00"]
    );
    assert_eq!(
        firings("0 2 5 * 1", friday),
        ["Mon 01-04 01:00", "Tue 01-05 01:00", "Mon 01-11 01:00"]
    );
}

#[test]
fn a_change_of_clocks_neither_skips_nor_repeats_a_firing() {
    let daily = |after| firings("30 2 * * *", after);
    assert_eq!(
        daily("2027-03-27T00:00:00Z"),
        ["Sat 03-27 01:30", "Sun 03-28 01:00", "Mon 03-29 00:30"]
    );
    assert_eq!(
        daily("2027-10-30T00:00:00Z"),
        ["Sat 10-30 00:30", "Sun 10-31 00:30", "Mon 11-01 01:30"]
    );
}

#[test]
fn impossible_schedules_are_refused() {
    let refusal = |text| Schedule::parse(text, Tz::UTC).unwrap_err();
    assert!(refusal("0 0 2 * * 6").contains("five fields"));
    assert!(refusal("0 2 30 2 *").contains("never comes"));
    assert!(refusal("0 2 * * 8").contains("not a weekday"));
    for typo in ["-00 2 * 7* 6", "0 2 1jan /2 *", "0 ,2 ** * *"] {
        assert!(refusal(typo).contains("malformed"));
    }
    assert!(refusal("61 2 * * *").contains("out of range"));
}
