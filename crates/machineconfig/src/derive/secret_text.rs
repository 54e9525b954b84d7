//! Finding the secrets in a file or a manifest that people wrote. In doubt, a value is secret.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

macro_rules! patterns {
    ($($(#[$doc:meta])* $name:ident = $pattern:literal;)*) => {$(
        $(#[$doc])*
        static $name: LazyLock<Regex> =
            LazyLock::new(|| Regex::new($pattern).expect("a constant pattern"));
    )*};
}

patterns! {
    SECRET_KEY = r"(?i-u)token|secret|passw|passphrase|credential|private|api[-_]?key|(pass|pwd?|auth|authorization|key|psk|salt|cookie|dsn|community|webhook(_?url)?|(^|[-_.])pin)s?[0-9]*$";
    /// It says where a secret is, and not what it is.
    REFERENCE_KEY = r"(?i-u)^existing|(name|namespace|ref|file|path|dir|ttl|type|enabled|topologykey|pullsecret)s?$|public";
    /// A key, and what parts it from its value.
    ASSIGNMENT = r#"([A-Za-z0-9_.-]+)["']?[ \t]*[:=][ \t]*"#;
    /// The same with only a space, as after an option.
    OPTION = r#"(?:^|[ \t"'])--?([A-Za-z0-9_.-]+)["',]*[ \t]+"#;
    /// Or as in a netrc, or the config of a UPS's monitor.
    SECRET_WORD = r"(?i-u)(?:^|[ \t])([a-z_-]*(?:pass|passw[a-z]*|passphrase|token|secret|key|psk|community)|MONITOR)[ \t]+";
    HARMLESS_VALUE = r#"(?i-u)^["']?(|true|false|yes|no|null|none|\{\}|\[\]|\$[({][a-z_]+[)}]|/(etc|var|run|usr)/[a-z0-9_./-]*)["']?,?$"#;
    /// A URL with a user or a signature, a header's token, a password's hash, a UUID, or a token of
    /// Talos or kubeadm.
    CREDENTIAL = r"(?i-u)://[!-.0-~]*@|\b(bearer|basic) [a-z0-9+/=._-]{8}|[?&](sig|signature)=|\$(2[aby]|[156y]|argon2[a-z]*)\$|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[a-z0-9]{6}\.[a-z0-9]{16}\b";
    RUN = r"[A-Za-z0-9]{20,}";
    CHECKSUM = r"(?i-u)sha(256|512)|checksum|digest";
    BASE64_LINE = r"^[A-Za-z0-9+/=]+$";
    /// The name of a variable whose value has a key of its own.
    VARIABLE = r#"name["']?[ \t]*:[ \t]*["']?([A-Za-z0-9_.-]+)"#;
    OBJECT_KIND = r#"(?m)^kind:[ \t]*["']?([A-Za-z0-9]+)"#;
    ANY_SECRET = r#"kind["']?[ \t]*:[ \t]*["']?Secret["']?[ \t]*(,|\}|#|\r?\n|$)"#;
    ANY_DATA = r#"(?:(?-u:\b)data|stringData)["']?[ \t]*:"#;
    DOCUMENT_END = r"(?m)^---([ \t\r]|$)";
}

/// Whether a value is secret for being under this key.
pub fn is_secret_key(key: &str) -> bool {
    SECRET_KEY.is_match(key) && !REFERENCE_KEY.is_match(key)
}

/// Whether it is an option whose value, in the next argument, is secret.
pub fn is_secret_option(argument: &str) -> bool {
    argument.starts_with('-') && !argument.contains('=') && is_secret_key(argument)
}

pub fn holds_a_secret(text: &str) -> bool {
    !spans(text, &[]).is_empty()
}

pub fn is_a_manifest(text: &str) -> bool {
    text.contains("apiVersion") && OBJECT_KIND.is_match(text)
}

/// The parts of a text that may be secret, in order. `known` are secrets from elsewhere.
pub fn spans(text: &str, known: &[String]) -> Vec<Range<usize>> {
    let ends = DOCUMENT_END.find_iter(text).map(|found| found.start());
    let mut spans = Vec::new();
    let mut start = 0;
    for end in ends.chain([text.len()]) {
        let found = of_document(&text[start..end], known).into_iter();
        spans.extend(found.map(|span| start + span.start..start + span.end));
        start = end;
    }
    spans
}

/// The key that a secret comes after, as a word for its name.
pub fn key_before<'a>(text: &'a str, span: &Range<usize>) -> Option<&'a str> {
    let line = text[..span.start].trim_end().rsplit('\n').next()?;
    Some(ASSIGNMENT.captures_iter(line).last()?.get(1)?.as_str())
}

fn of_document(text: &str, known: &[String]) -> Vec<Range<usize>> {
    let kind = OBJECT_KIND.captures(text).and_then(|found| found.get(1));
    let kind = kind.map(|kind| kind.as_str());
    // A Secret's data cannot be told by lines, as in a list of objects or in JSON.
    if !matches!(kind, Some("Secret" | "CustomResourceDefinition"))
        && ANY_SECRET.is_match(text)
        && ANY_DATA.is_match(text)
    {
        let start = if text.starts_with("---\n") { 4 } else { 0 };
        return Vec::from_iter(Some(start..text.trim_end().len()));
    }
    let mut scanner = Scanner {
        kind,
        known,
        ..Scanner::default()
    };
    let mut spans: Vec<Range<usize>> = Vec::new();
    let mut offset = 0;
    for line in text.split_inclusive('\n') {
        let end = offset + line.trim_end().len();
        match (scanner.judge(line.trim_end()), spans.last_mut()) {
            (Verdict::Public, _) => {}
            (Verdict::GoesOn, Some(last)) if scanner.was_secret => last.end = end,
            (Verdict::GoesOn, _) => spans.push(offset + indent_of(line)..end),
            (Verdict::From(start), _) => spans.push(offset + start..end),
        }
        if !line.trim().is_empty() {
            scanner.was_secret = spans.last().is_some_and(|last| last.end == end);
        }
        offset += line.len();
    }
    spans
}

enum Verdict {
    Public,
    /// The line is secret from here to its end.
    From(usize),
    /// All of the line belongs to a secret that an earlier one announced.
    GoesOn,
}

/// Reads one document, line by line.
#[derive(Default)]
struct Scanner<'a> {
    /// If it is a Kubernetes object.
    kind: Option<&'a str>,
    known: &'a [String],
    was_secret: bool,
    /// What is indented more than this is secret.
    secret_below: Option<usize>,
    /// All is secret up to the line that has this.
    secret_until: Option<&'static str>,
    is_in_certificate: bool,
    is_in_secret_data: bool,
    /// The line before has named a secret variable or option.
    awaits_value: bool,
}

impl Scanner<'_> {
    fn judge(&mut self, line: &str) -> Verdict {
        let (indent, words) = (indent_of(line), line.trim_start());
        if words.is_empty() {
            return Verdict::Public;
        }
        if let Some(end) = self.secret_until {
            self.secret_until.take_if(|_| line.contains(end));
            return Verdict::GoesOn;
        }
        let is_below = |above| indent > above || (indent == above && words.starts_with("- "));
        if self.secret_below.is_some_and(is_below) {
            return Verdict::GoesOn;
        }
        self.secret_below = None;
        if self.is_in_certificate && BASE64_LINE.is_match(words) {
            return Verdict::Public;
        }
        self.is_in_certificate = words == "-----BEGIN CERTIFICATE-----";
        if self.was_secret && BASE64_LINE.is_match(words) {
            return Verdict::GoesOn;
        }
        if self.kind == Some("Secret") && indent == 0 && !words.starts_with('#') {
            self.is_in_secret_data = ANY_DATA.find(line).is_some_and(|it| it.start() <= 1);
        }
        let starts = [self.after_key(line), self.by_look(line), self.by_name(line)];
        match starts.into_iter().flatten().min() {
            Some(start) => Verdict::From(start),
            None => Verdict::Public,
        }
    }

    /// The keys of most objects are Kubernetes' own, and hold no file.
    fn has_free_keys(&self) -> bool {
        matches!(self.kind, None | Some("ConfigMap" | "Secret"))
    }

    /// Where the value of each secret key starts.
    fn secret_keys(&self, line: &str) -> Vec<usize> {
        let is_secret = |found: &regex::Captures| match &found[1] {
            _ if self.is_in_secret_data => true,
            "last-applied-configuration" => true,
            // As in a toleration, or a reference to a Secret.
            "key" => self.has_free_keys(),
            key => is_secret_key(key),
        };
        let keys = ASSIGNMENT
            .captures_iter(line)
            .chain(OPTION.captures_iter(line))
            .filter(is_secret);
        let words = SECRET_WORD
            .captures_iter(line)
            .filter(|_| self.has_free_keys());
        let ends = keys.chain(words).filter_map(|found| found.get(0));
        let mut starts = Vec::from_iter(ends.map(|found| found.end()));
        starts.sort();
        starts
    }

    /// Where the value of a secret key starts, if it is on the key's line.
    fn after_key(&mut self, line: &str) -> Option<usize> {
        if self.kind == Some("CustomResourceDefinition") {
            return None;
        }
        let starts = self.secret_keys(line);
        if self.is_in_secret_data && starts.is_empty() {
            return Some(indent_of(line));
        }
        let is_data_itself = self.is_in_secret_data && indent_of(line) == 0;
        let key_column = line.len() - line.trim_start_matches([' ', '\t', '-']).len();
        for start in starts {
            let value = line[start..].trim_start_matches([' ', '\t', '=', ':']);
            if value.is_empty() && (is_data_itself || !self.has_free_keys()) {
                continue;
            }
            if value.is_empty() || is_block_header(value) {
                self.secret_below = Some(key_column);
                return None;
            }
            if self.is_in_secret_data || !HARMLESS_VALUE.is_match(value) {
                self.secret_below = Some(key_column);
                self.secret_until = closer_of(value);
                return Some(line.len() - value.len());
            }
        }
        None
    }

    /// Where a value starts that is secret under whatever key.
    fn by_look(&mut self, line: &str) -> Option<usize> {
        let armour = line.find("-----BEGIN").filter(|_| !self.is_in_certificate);
        if armour.is_some() && !line.contains("-----END") {
            self.secret_until = Some("-----END");
        }
        let random = RUN
            .find_iter(line)
            .find(|run| is_random(run.as_str()) && !CHECKSUM.is_match(&line[..run.start()]));
        let looks = [random, CREDENTIAL.find(line)].map(|found| Some(found?.start()));
        let known = self.known.iter().map(|secret| line.find(secret));
        let starts = looks.into_iter().chain(known).chain([armour]);
        let start = starts.flatten().min()?;
        let space = line[..start].rfind([' ', '\t']);
        Some(space.map_or(0, |space| space + 1))
    }

    /// Where the value of a secret variable or option starts, if it is apart from its name.
    fn by_name(&mut self, line: &str) -> Option<usize> {
        let item = line.trim_start().strip_prefix("- ");
        let names_a_secret = VARIABLE.captures_iter(line).any(|it| is_secret_key(&it[1]));
        let is_option = item.is_some_and(|it| is_secret_option(it.trim_matches(['"', '\''])));
        let was_awaited = std::mem::replace(&mut self.awaits_value, names_a_secret || is_option);
        if !was_awaited && !names_a_secret {
            return None;
        }
        if let Some(key) = ASSIGNMENT.captures_iter(line).find(|it| &it[1] == "value") {
            let key = key.get(0)?;
            self.secret_below = Some(key.start());
            let value = &line[key.end()..];
            let is_here = !is_block_header(value) && !HARMLESS_VALUE.is_match(value);
            return is_here.then_some(key.end());
        }
        let item = item.filter(|it| was_awaited && !it.starts_with('-') && !it.contains(": "))?;
        Some(line.len() - item.len())
    }
}

/// Words that are run together have few digits, and mostly letters of one case.
fn is_random(run: &str) -> bool {
    let count = |kind: fn(&u8) -> bool| run.bytes().filter(kind).count();
    let of_rarer_case = count(u8::is_ascii_uppercase).min(count(u8::is_ascii_lowercase));
    count(u8::is_ascii_digit) >= 2 || of_rarer_case * 3 > run.len()
}

fn indent_of(line: &str) -> usize {
    line.len() - line.trim_start().len()
}

fn is_block_header(value: &str) -> bool {
    ["|", "|-", "|+", ">", ">-", ">+"].contains(&value)
}

/// What ends a value that this line leaves open.
fn closer_of(value: &str) -> Option<&'static str> {
    for quote in ["\"\"\"", "'''"] {
        if value.matches(quote).count() == 1 {
            return Some(quote);
        }
    }
    let brackets = [('[', "]"), ('{', "}")];
    let is_open = |(open, close): &(char, &str)| value.starts_with(*open) && !value.contains(close);
    brackets.into_iter().find(is_open).map(|(_, close)| close)
}
