//! Feeds damaged copies of good inputs to the parsers that kedge has written itself. None may panic,
//! and what one accepts must still mean something. `KEDGE_SEEDS=0..1000000` tries more.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use chrono::{Datelike, Timelike};
use kedge_base::Time;
use kedge_base::yaml::{self, Flavor};
use kedge_machineconfig::{Config, Patch, merge_like_talosctl};
use kedge_model::{Mark, Notes, PlainMark, Schedule, Window};
use kedge_sops::Keys;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::scenario::seeds;
use crate::support::secrets::case;

const WORDS: &str = "~ 0 -1 7 60 4294967296 18446744073709551616 1e400 .nan 0x 1.10 [] {} [[]] {a} [ { , : - ? # \" ' \\ \\u0000 \
    é \u{2028} \u{feff} *a &a << !!binary !!str | > --- ... \t \n \r\n \0 null true / * */0 1-0 $patch delete replace ${kedge: ENC[ ] sops";

struct Fuzzer {
    corpus: Vec<String>,
    words: regex::Regex,
}

impl Fuzzer {
    fn new(corpus: impl IntoIterator<Item = String>) -> Self {
        let corpus = Vec::from_iter(corpus);
        assert!(!corpus.is_empty());
        let words = regex::Regex::new(r"[\w+=]+").unwrap();
        Self { corpus, words }
    }

    /// A word, a line or a character, with where it starts.
    fn piece<'a>(&self, text: &'a str, random: &mut Xoshiro256PlusPlus) -> (usize, &'a str) {
        let at = text.floor_char_boundary(random.random_range(0..=text.len()));
        let line = text[..at].rfind('\n').map_or(0, |end| end + 1);
        match random.random_range(0..4) {
            0 => (
                at,
                &text[at..text.ceil_char_boundary((at + 1).min(text.len()))],
            ),
            1 => (
                line,
                text[line..]
                    .split_inclusive('\n')
                    .next()
                    .unwrap_or_default(),
            ),
            _ => self
                .words
                .find_at(text, at)
                .map_or((at, ""), |it| (it.start(), it.as_str())),
        }
    }

    fn damage(&self, text: &str, random: &mut Xoshiro256PlusPlus) -> String {
        let mut text = text.to_owned();
        for _ in 0..random.random_range(1..4) {
            let (at, old) = self.piece(&text, random);
            let word = *Vec::from_iter(WORDS.split(' ')).choose(random).unwrap();
            let (_, other) = self.piece(self.corpus.choose(random).unwrap(), random);
            let new = match random.random_range(0..8) {
                0 => String::new(),
                1 => old.repeat(2),
                2 => format!("{word}{old}"),
                3 => format!(" {old}"),
                4 | 5 => word.to_owned(),
                _ => other.to_owned(),
            };
            text.replace_range(at..at + old.len(), &new);
        }
        text
    }

    /// `check` gets the number of a good input and a damaged copy, and tells if that was accepted.
    fn run(&self, default: &str, check: impl Fn(usize, &str) -> bool) {
        let seeds = seeds::chosen(default);
        let mut accepted = 0;
        for seed in &seeds {
            let random = &mut Xoshiro256PlusPlus::seed_from_u64(*seed);
            let number = random.random_range(0..self.corpus.len());
            let text = self.damage(&self.corpus[number], random);
            let outcome =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(number, &text)));
            accepted += usize::from(outcome.unwrap_or_else(|_| panic!("seed {seed}: {text:?}")));
        }
        println!("{accepted} of {} were accepted", seeds.len());
        assert!(seeds.len() < 100 || (1..seeds.len()).contains(&accepted));
    }
}

/// Each file of each case that has this stem.
fn files(cases: &Path, stem: &str) -> Vec<PathBuf> {
    let entries = |dir: &Path| {
        fs::read_dir(dir)
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
    };
    let mut found = Vec::from_iter(entries(cases).flat_map(|case| entries(&case)));
    found.retain(|path| {
        path.file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .starts_with(stem)
    });
    found.sort();
    found
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn a_damaged_sops_file_is_refused_or_has_no_value_that_was_not_encrypted_in_it() {
    let keys = Keys::parse(&read(case("test-key.txt"))).unwrap();
    let opens = |path: &PathBuf| {
        kedge_sops::documents(path.to_str().unwrap(), read(path).as_bytes(), &keys).is_ok()
    };
    let paths = Vec::from_iter(files(&case(""), "secret").into_iter().filter(opens));
    let fuzzer = Fuzzer::new(paths.iter().map(read));
    let values = |name: &str, text: &str| {
        let mut values = Vec::new();
        for document in
            &mut kedge_sops::documents_as(name, text.as_bytes(), &keys, Flavor::Sops).ok()?
        {
            document.each_scalar(&mut |it| {
                values.extend(it.as_text().map(|_| it.expose_json().to_string()))
            });
        }
        // The MAC is of the values' text, one after the other.
        Some(values.concat().replace('"', ""))
    };
    let name = |number: usize| paths[number].to_str().unwrap();
    let good =
        Vec::from_iter((0..paths.len()).map(|number| values(name(number), &fuzzer.corpus[number])));
    fuzzer.run("0..1500", |number, text| {
        let _ = kedge_sops::shape(name(number), text.as_bytes());
        let Some(found) = values(name(number), text) else {
            return false;
        };
        kedge_sops::plain_bytes(name(number), text.as_bytes(), &keys).ok();
        assert!(Some(found) == good[number] || text.contains("mac_only_encrypted: true"));
        true
    });
}

#[test]
fn a_damaged_patch_is_refused_or_gives_a_config_that_reads_back_the_same() {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/patch-cases");
    let paths = files(&cases, "patch");
    let base = |path: &PathBuf| yaml::documents(&read(path.with_file_name("base.yaml"))).unwrap();
    let bases = Vec::from_iter(paths.iter().map(base));
    Fuzzer::new(paths.iter().map(read)).run("0..3000", |number, text| {
        let merged = || {
            let documents = yaml::documents_with(text, Flavor::Talos).ok()?;
            let patch = Patch::new("patch.yaml", documents).ok()?;
            merge_like_talosctl("base.yaml", bases[number].clone(), &[patch], None).ok()
        };
        let Some((documents, _)) = merged() else {
            return false;
        };
        let config = Config::from_documents(documents);
        if let Ok(read) = Config::parse(yaml::to_text(config.documents()).as_bytes()) {
            assert_eq!(read.digest(), config.digest());
        }
        let before = Config::from_documents(bases[number].clone());
        let talos = "1.14".parse().unwrap();
        assert_eq!(
            config.diff(&before, talos).is_empty(),
            config.digest() == before.digest()
        );
        true
    });
}

#[test]
fn a_damaged_mark_is_no_mark_or_is_written_back_the_same() {
    let files = [
        include_str!("../data/stored-1/marks.txt"),
        include_str!("../data/stored-1/dhcp-and-metal-marks.txt"),
        include_str!("../data/stored-1/adopted-marks.txt"),
        include_str!("../data/stored-1/plain-marks.txt"),
    ];
    let lines = files.into_iter().flat_map(str::lines);
    Fuzzer::new(lines.map(|line| format!("Rack 4\r\n\r\n{line}\nAsk first"))).run(
        "0..5000",
        |_, text| {
            let notes = Notes(text.into());
            let words = notes.without_mark();
            assert!(!words.has_any_mark());
            let (node, plain) = (notes.mark::<Mark>(), notes.mark::<PlainMark>());
            if let Some(mark) = &node {
                let written = notes.with_mark(mark);
                assert_eq!(written.mark(), node);
                assert!(
                    written
                        .without_mark()
                        .0
                        .split_whitespace()
                        .eq(words.0.split_whitespace())
                );
            }
            if let Some(mark) = &plain {
                assert_eq!(notes.with_mark(mark).mark(), plain);
            }
            node.is_some() || plain.is_some()
        },
    );
}

#[test]
fn a_damaged_crontab_is_refused_or_fires_when_it_says() {
    let good = [
        "0 2 * * 6",
        "*/15 1-5,22 * * mon-fri",
        "30 2 29 2 *",
        "0 0 1,15 jan-jun 0",
        "5-55/10 */6 */2 * 5-7",
    ];
    let start: Time = "2027-03-27T12:00:00Z".parse().unwrap();
    Fuzzer::new(good.map(String::from)).run("0..3000", |_, text| {
        let Ok(schedule) = Schedule::parse(text, chrono_tz::UTC) else {
            return false;
        };
        let next = schedule.next_after(start).unwrap();
        let values = [next.minute(), next.hour(), 0, next.month()];
        for (place, field) in text.split_whitespace().enumerate() {
            if let (0 | 1 | 3, Ok(wanted)) = (place, field.parse::<u32>()) {
                assert_eq!(values[place], wanted);
            }
        }
        // The clocks there change in the night after `start`.
        let start_there = Schedule::parse(text, chrono_tz::Europe::Paris).unwrap();
        let opens = start_there.next_after(start).unwrap();
        let window = Window {
            start: start_there,
            duration: Duration::from_secs(30),
        };
        assert!(
            next > start
                && window.is_open(opens)
                && !window.is_open(opens - Duration::from_secs(1))
        );
        true
    });
}
