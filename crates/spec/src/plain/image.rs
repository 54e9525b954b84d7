//! The cloud image that a plain VM's template is built from.

use url::Url;

use crate::format::CloudImage;
use crate::guest::Layers;
use kedge_base::problem::Problem;
use kedge_model::Download;

pub fn download(image: &CloudImage, layers: &Layers) -> Result<Download, Problem> {
    let problem = |key, message| layers.problem(&["image", key], message);
    let url = Url::parse(image.url.trim())
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url
        .filter(|url| url.password().is_none())
        .ok_or_else(|| problem("url", "expected an HTTP or HTTPS URL"))?;
    let (stem, extension) = url
        .path()
        .rsplit('/')
        .next()
        .and_then(|file| file.rsplit_once('.'))
        .unwrap_or_default();
    let may_be_raw = extension == "img";
    let extension = match extension {
        "qcow2" | "img" => "qcow2",
        "raw" => "raw",
        "vmdk" => "vmdk",
        _ => {
            return Err(problem(
                "url",
                "Proxmox imports only an uncompressed .qcow2, .img, .raw or .vmdk",
            ));
        }
    };
    // As a list of sums has it, the file's name follows.
    let sum = image
        .checksum
        .split_whitespace()
        .next()
        .and_then(|sum| sum.rsplit(':').next())
        .unwrap_or_default();
    let algorithm = match hex::decode(sum).map(|bytes| bytes.len()) {
        Ok(32) => "sha256",
        Ok(64) => "sha512",
        _ => {
            return Err(problem(
                "checksum",
                "expected a SHA-256 or SHA-512 in hexadecimal",
            ));
        }
    };
    let words = stem
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let title = format!(
        "{:.40}",
        words
            .chain(["image"])
            .take(3)
            .collect::<Vec<_>>()
            .join("-")
            .to_lowercase()
    );
    Ok(Download {
        url: url.to_string(),
        checksum: Some((algorithm, sum.to_lowercase())),
        title,
        extension,
        may_be_raw,
        schematic: None,
        has_agent: false,
    })
}
