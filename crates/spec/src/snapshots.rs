//! `policy.snapshots`, with its defaults.

use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::{Source, format, policy};
use kedge_base::problem::Problem;
use kedge_model::{Retention, S3, SnapshotPolicy, Trust};

const DAILY: &str = "0 3 * * *";

pub fn read(entry: &format::Snapshots, source: &Source) -> Result<SnapshotPolicy, Problem> {
    if let Err(problem) = kedge_sops::encrypting(&entry.recipients, std::io::sink())
        && !entry.recipients.is_empty()
    {
        return Err(source.problem(&["policy", "snapshots", "recipients"], problem.message));
    }
    let schedule = Some(entry.schedule.as_deref().unwrap_or(DAILY))
        .filter(|text| kedge_base::yaml::boolean(text) != Some(false))
        .map(|text| policy::schedule(text, &entry.timezone, source, "snapshots", "schedule"));
    let in_s3 = source.within(&["policy", "snapshots", "s3"]);
    Ok(SnapshotPolicy {
        schedule: schedule.transpose()?,
        retention: retention(entry),
        s3: entry.s3.as_ref().map(|it| s3(it, &in_s3)).transpose()?,
        recipients: [source.files.recipients(), entry.recipients.clone()].concat(),
    })
}

/// Whoever has set `keep` has sized a disk by it.
fn retention(entry: &format::Snapshots) -> Retention {
    let only_newest = Retention {
        keep: entry.keep.map_or(14, |keep| keep.get().into()),
        ..Retention::default()
    };
    match (&entry.retain, entry.keep) {
        (Some(retain), _) => Retention {
            hourly: retain.hourly.into(),
            daily: retain.daily.into(),
            weekly: retain.weekly.into(),
            monthly: retain.monthly.into(),
            ..only_newest
        },
        (None, Some(_)) => only_newest,
        (None, None) => Retention {
            daily: 14,
            weekly: 8,
            ..only_newest
        },
    }
}

fn s3(entry: &format::S3, source: &Source) -> Result<S3, Problem> {
    let trust = entry
        .ca
        .as_ref()
        .map(|path| source.follow(&["ca"], path, |path| source.files.certificates(path)));
    let key = |name: &str, reference| {
        let secret = source.secret(&[name], reference)?.unwrap_or_default();
        Ok::<SecretString, Problem>(secret.expose_secret().trim().into())
    };
    let bucket = bucket(&entry.bucket, source)?;
    Ok(S3 {
        endpoint: endpoint(&entry.endpoint, &bucket, source)?,
        bucket,
        region: entry
            .region
            .as_ref()
            .map_or("us-east-1".into(), |it| it.0.clone()),
        prefix: prefix(entry.prefix.as_deref().unwrap_or_default(), source)?,
        is_path_style: entry.path_style.unwrap_or(true),
        trust: trust
            .transpose()?
            .flatten()
            .map_or(Trust::SystemRoots, Trust::Authority),
        access_key: key("accessKey", &entry.access_key)?,
        secret_key: key("secretKey", &entry.secret_key)?,
    })
}

fn endpoint(text: &str, bucket: &str, source: &Source) -> Result<Url, Problem> {
    let text = text.trim().trim_end_matches('/');
    let scheme = if text.contains("://") { "" } else { "https://" };
    let is_plain = |url: &Url| {
        ["http", "https"].contains(&url.scheme())
            && url.username().is_empty()
            && url.password().is_none()
    };
    let url = Url::parse(&format!("{scheme}{text}/"))
        .ok()
        .filter(is_plain);
    let url = url.ok_or_else(|| {
        source.problem(
            &["endpoint"],
            "expected an HTTP or HTTPS URL, without a login",
        )
    })?;
    let is_in_host = url
        .host_str()
        .is_some_and(|host| host.starts_with(&format!("{bucket}.s3.")));
    if url.path() != "/" || is_in_host {
        let problem = source.problem(&["endpoint"], "expected only the server");
        return Err(problem.hint("the bucket goes under `bucket`, and a folder under `prefix`"));
    }
    Ok(url)
}

fn bucket(text: &str, source: &Source) -> Result<String, Problem> {
    let name = text
        .trim()
        .trim_start_matches("s3://")
        .trim_end_matches('/');
    if !is_segment(name) {
        let problem = source.problem(&["bucket"], "expected a bucket's name");
        return Err(problem.hint("a folder in it goes under `prefix`"));
    }
    Ok(name.to_owned())
}

fn prefix(text: &str, source: &Source) -> Result<String, Problem> {
    let folders = text.trim().split('/').filter(|it| !it.is_empty());
    if !folders.clone().all(is_segment) {
        return Err(source.problem(
            &["prefix"],
            "expected folders of letters, digits, `-`, `_` and `.`",
        ));
    }
    Ok(folders.flat_map(|folder| [folder, "/"]).collect())
}

fn is_segment(text: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    text.chars().all(is_allowed) && text.chars().any(|letter| letter != '.')
}
