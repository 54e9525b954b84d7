//! Which chart a component installs, at which version, and from where.

use std::collections::BTreeMap;
use std::io::Read;

use bytes::Bytes;
use secrecy::ExposeSecret;
use url::Url;

use super::{Folder, format, variables};
use crate::files::{Files, normalize};
use crate::format::Identifier;
use crate::{Diagnostics, Source};
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_model::{Access, Chart, ChartVersion, Origin, Pin, Upstream, digest};

const LARGEST_CHART: u64 = 64 << 20;

/// The inner None is for a component without a chart, or one whose version is sealed.
pub fn read(
    folder: &Folder,
    file: &format::Component,
    diagnostics: &mut Diagnostics,
) -> Option<Option<(Chart, ChartVersion)>> {
    let source = &folder.source;
    let is_remote = file.repository.is_some()
        || file
            .chart
            .as_ref()
            .is_some_and(|chart| chart.contains("://"));
    let unused = ["repository", "credentials", "ca", "plainHttp"]
        .into_iter()
        .find(|key| source.at(&[key]).is_some());
    if let Some(key) = unused
        && (file.chart.is_none() || !is_remote)
    {
        diagnostics.add(source.problem(
            &[key],
            "this is only for a `chart` from a repository or a registry",
        ));
        return None;
    }
    let Some(chart) = file.chart.as_deref().map(str::trim) else {
        return Some(None);
    };
    let shared = format!("{}/version", folder.path);
    let own = format!("{}/version-{}", folder.path, folder.cluster);
    let mut versions = Vec::new();
    for (path, only_for) in [
        (own, Some(folder.cluster.to_owned())),
        (shared.clone(), None),
    ] {
        if source.files.has(&path) {
            versions.push((
                diagnostics.take(source.files.version::<ChartVersion>(&path))?,
                path,
                only_for,
            ));
        }
    }
    if !is_remote {
        let (chart, version) = diagnostics
            .take(source.follow(&["chart"], chart, |path| in_git(source.files, path)))?;
        if let Some((Some(pinned), path, _)) = versions.first()
            && !pinned.is(&version.to_string())
        {
            let problem = Problem::new(format!(
                "says {pinned}, but the chart's Chart.yaml says {version}"
            ));
            diagnostics.add(
                problem
                    .in_file(path)
                    .hint("make them equal, or remove this file"),
            );
        }
        return Some(Some((chart, version)));
    }
    let access = diagnostics.take(access(file, source));
    if versions.is_empty() {
        let problem = source.problem(&["chart"], format!("there is no file {shared}"));
        diagnostics.add(problem.hint("write the chart's version into it, on one line"));
    }
    let (chart, upstream) =
        diagnostics.take(remote(chart, file, access.unwrap_or_default(), source))?;
    for (version, path, only_for) in &versions {
        let Some(version) = version else { continue };
        diagnostics.pins.insert(Pin {
            path: path.clone(),
            key: None,
            version: version.to_string(),
            upstream: upstream.clone(),
            only_for: only_for.clone(),
        });
    }
    Some(
        versions
            .into_iter()
            .next()?
            .0
            .map(|version| (chart, version)),
    )
}

fn remote(
    chart: &str,
    file: &format::Component,
    access: Access,
    source: &Source,
) -> Result<(Chart, Upstream), Problem> {
    let repository = file
        .repository
        .as_deref()
        .map(|url| url.trim().trim_end_matches('/'));
    let (key, address) = match repository {
        Some(_) if chart.contains("://") => {
            return Err(source.problem(&["repository"], "`chart` is a whole address already"));
        }
        Some(repository) if repository.starts_with("oci://") => {
            ("repository", format!("{repository}/{chart}"))
        }
        Some(repository) => (
            "repository",
            repository.trim_end_matches("/index.yaml").to_owned(),
        ),
        None => ("chart", chart.trim_end_matches('/').to_owned()),
    };
    let schemes = if key == "chart" {
        &["oci"][..]
    } else {
        &["https", "http", "oci"]
    };
    let url = Url::parse(&address)
        .ok()
        .filter(|url| schemes.contains(&url.scheme()) && url.has_host());
    let url = url.ok_or_else(|| {
        let hint =
            "give a `chart` and its `repository: https://…`, or `chart: oci://HOST/PATH/NAME`";
        source
            .problem(&[key], "this is not a chart repository or registry")
            .hint(hint)
    })?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(source
            .problem(&[key], "an address may not hold credentials")
            .hint("move them to `credentials`"));
    }
    let name = if url.scheme() == "oci" {
        url.path().rsplit('/').next().unwrap_or_default()
    } else {
        chart
    };
    let Identifier(name) = Identifier::try_from(name.to_owned()).map_err(|_| {
        let hint =
            "leave out any repository's nickname, and put the version into the file `version`";
        source
            .problem(&["chart"], format!("`{name}` is not a chart's name"))
            .hint(hint)
    })?;
    if url.scheme() == "oci" {
        let reference = format!("{}{}", url.authority(), url.path());
        let plain_http = file.plain_http;
        let upstream = Upstream::Registry {
            reference: reference.clone(),
            plain_http,
        };
        return Ok((
            Chart {
                name,
                origin: Origin::Registry {
                    reference,
                    plain_http,
                    access,
                },
            },
            upstream,
        ));
    }
    if file.plain_http {
        return Err(source.problem(
            &["plainHttp"],
            "this is for registries; a repository's address can say http://",
        ));
    }
    let upstream = Upstream::Repository {
        url: address,
        chart: name.clone(),
    };
    Ok((
        Chart {
            name,
            origin: Origin::Repository { url, access },
        },
        upstream,
    ))
}

fn access(file: &format::Component, source: &Source) -> Result<Access, Problem> {
    let ca = file
        .ca
        .as_ref()
        .map(|path| source.follow(&["ca"], path, |path| source.files.certificates(path)));
    let mut access = Access {
        login: None,
        ca: ca.transpose()?.flatten(),
    };
    if file.credentials.is_some() {
        let [username, password] =
            ["username", "password"].map(|key| variables::text(source, &["credentials", key]));
        let (username, _) = username?;
        let (password, is_secret) = password?;
        if !is_secret {
            let problem = source.problem(
                &["credentials", "password"],
                "a password may not be in plain text",
            );
            return Err(problem
                .hint("store it with `kedge secret set NAME`, and write {secret: NAME} here"));
        }
        let [username, password] =
            [username, password].map(|text| text.expose_secret().trim().to_owned());
        access.login = Some((username.into(), password.into()));
    }
    Ok(access)
}

/// A folder, or the archive that `helm package` makes of one.
fn in_git(files: &Files, path: &str) -> Result<(Chart, ChartVersion), Problem> {
    let contents = if files.has(path) {
        unpack(files.bytes(path)?).map_err(|error| {
            Problem::new(format!("is not a packaged chart: {error}")).in_file(path)
        })?
    } else {
        files
            .within(path)
            .map(|(name, path)| Ok((name.to_owned(), files.bytes(path)?.clone())))
            .collect::<Result<_, Problem>>()?
    };
    let description = contents.get("Chart.yaml").ok_or_else(|| {
        Problem::new(format!("there is no {path}/Chart.yaml"))
            .hint("give the chart's folder from the repository's root, or name its `repository`")
    })?;
    let in_description = |problem: Problem| problem.in_file(format!("{path}/Chart.yaml"));
    let description = yaml::text(description)
        .and_then(|text| yaml::documents_with(text, yaml::Flavor::Rendered))
        .and_then(yaml::single_document)
        .map_err(in_description)?;
    let text = |key| {
        description
            .get(key)
            .and_then(yaml::Node::as_text)
            .ok_or_else(|| in_description(Problem::new(format!("has no `{key}`"))))
    };
    let version = text("version")?.parse().map_err(|why: &str| {
        in_description(Problem::new(why).at_line(description.line_of(&["version"])))
    })?;
    let digest = digest(
        contents
            .iter()
            .flat_map(|(name, bytes)| [name.as_bytes(), bytes]),
    );
    Ok((
        Chart {
            name: text("name")?.to_owned(),
            origin: Origin::Git {
                files: contents.into(),
                digest,
            },
        },
        version,
    ))
}

fn unpack(archive: &[u8]) -> Result<BTreeMap<String, Bytes>, Box<dyn std::error::Error>> {
    let mut plain = Vec::new();
    if flate2::read::GzDecoder::new(archive)
        .take(LARGEST_CHART + 1)
        .read_to_end(&mut plain)? as u64
        > LARGEST_CHART
    {
        return Err(format!("it unpacks to more than {} MiB", LARGEST_CHART >> 20).into());
    }
    let mut contents = BTreeMap::new();
    for entry in tar::Archive::new(&plain[..]).entries()? {
        let mut entry = entry?;
        let mut bytes = Vec::new();
        let path = normalize(&entry.path()?.to_string_lossy())?;
        if entry.header().entry_type().is_file()
            && let Some((_, name)) = path.split_once('/')
        {
            entry.read_to_end(&mut bytes)?;
            contents.insert(name.to_owned(), bytes.into());
        }
    }
    Ok(contents)
}
