//! One S3 bucket, in path style, at the Image Factory's address. It checks no signature.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::header::{CONTENT_RANGE, ETAG, RANGE};
use http::{Method, Request, Response, StatusCode};

use crate::endpoint::Body;

pub const BUCKET: &str = "backups";
/// Far fewer than S3's 1,000, so that a client which reads only the first page is found out.
const KEYS_IN_A_PAGE: usize = 3;
const SMALLEST_PART: usize = 5 << 20;

#[derive(Clone, Default)]
pub struct S3 {
    pub objects: BTreeMap<String, Bytes>,
    /// The parts of each upload that has not been completed.
    pub uploads: BTreeMap<String, BTreeMap<u16, Bytes>>,
    pub(crate) is_down: bool,
    pub(crate) forbids_deleting: bool,
    begun: u64,
}

type Answer = Result<Response<Bytes>, (StatusCode, &'static str)>;

impl S3 {
    /// None for a request that is not for the bucket.
    pub(crate) fn serve(&mut self, request: &Request<Bytes>) -> Option<Response<Body>> {
        let path = request.uri().path().strip_prefix('/')?;
        let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
        let answer = (bucket == BUCKET).then(|| self.answer(key, request))?;
        let response = answer.unwrap_or_else(|(status, code)| {
            let mut response = xml("Error", format!("<Code>{code}</Code>"));
            *response.status_mut() = status;
            response
        });
        Some(response.map(Body::from))
    }

    fn answer(&mut self, key: &str, request: &Request<Bytes>) -> Answer {
        if self.is_down {
            return Err((StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable"));
        }
        let query = request.uri().query().unwrap_or_default().as_bytes();
        let query: BTreeMap<_, _> = url::form_urlencoded::parse(query).into_owned().collect();
        let no_upload = (StatusCode::NOT_FOUND, "NoSuchUpload");
        let body = request.body().clone();
        match (request.method(), query.get("uploadId")) {
            (&Method::GET, _) if key.is_empty() => Ok(self.list(&query)),
            (&Method::GET, _) => self.get(key, request),
            (&Method::DELETE, _) if self.forbids_deleting => {
                Err((StatusCode::FORBIDDEN, "AccessDenied"))
            }
            (&Method::DELETE, Some(id)) => self
                .uploads
                .remove(id)
                .map(|_| Response::default())
                .ok_or(no_upload),
            (&Method::DELETE, None) => {
                self.objects.remove(key);
                Ok(Response::default())
            }
            (&Method::PUT, None) => {
                self.objects.insert(key.to_owned(), body);
                Ok(Response::default())
            }
            (&Method::POST, None) => {
                self.begun += 1;
                self.uploads.insert(self.begun.to_string(), BTreeMap::new());
                Ok(xml(
                    "InitiateMultipartUploadResult",
                    format!("<UploadId>{}</UploadId>", self.begun),
                ))
            }
            (&Method::PUT, Some(id)) => {
                let number = query.get("partNumber").and_then(|it| it.parse().ok());
                let number = number.ok_or((StatusCode::BAD_REQUEST, "InvalidArgument"))?;
                self.uploads
                    .get_mut(id)
                    .ok_or(no_upload)?
                    .insert(number, body);
                let response = Response::builder().header(ETAG, format!("\"{number}\""));
                Ok(response.body(Bytes::new()).expect("the header is valid"))
            }
            (&Method::POST, Some(id)) => {
                let parts = Vec::from_iter(self.uploads.remove(id).ok_or(no_upload)?.into_values());
                if parts
                    .iter()
                    .rev()
                    .skip(1)
                    .any(|part| part.len() < SMALLEST_PART)
                {
                    return Err((StatusCode::BAD_REQUEST, "EntityTooSmall"));
                }
                self.objects.insert(key.to_owned(), parts.concat().into());
                Ok(xml("CompleteMultipartUploadResult", String::new()))
            }
            _ => Err((StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed")),
        }
    }

    fn list(&self, query: &BTreeMap<String, String>) -> Response<Bytes> {
        let given = |name: &str| query.get(name).map_or("", String::as_str);
        let is_next =
            |key: &str| key.starts_with(given("prefix")) && key > given("continuation-token");
        let mut rest = self.objects.iter().filter(|(key, _)| is_next(key));
        let page: Vec<_> = rest.by_ref().take(KEYS_IN_A_PAGE).collect();
        let row = |(key, bytes): &(&String, &Bytes)| {
            format!(
                "<Contents><Key>{key}</Key><Size>{}</Size></Contents>",
                bytes.len()
            )
        };
        let end = match rest.next().and(page.last()) {
            Some((last, _)) => format!(
                "<IsTruncated>true</IsTruncated><NextContinuationToken>{last}</NextContinuationToken>"
            ),
            None => "<IsTruncated>false</IsTruncated>".to_owned(),
        };
        xml(
            "ListBucketResult",
            page.iter().map(row).chain([end]).collect(),
        )
    }

    fn get(&self, key: &str, request: &Request<Bytes>) -> Answer {
        let object = self
            .objects
            .get(key)
            .ok_or((StatusCode::NOT_FOUND, "NoSuchKey"))?;
        let range = request.headers().get(RANGE).and_then(|range| {
            let (first, last) = range
                .to_str()
                .ok()?
                .strip_prefix("bytes=")?
                .split_once('-')?;
            first.parse::<usize>().ok().zip(last.parse::<usize>().ok())
        });
        let Some((first, last)) = range else {
            return Ok(Response::new(object.clone()));
        };
        if first >= object.len() || last < first {
            return Err((StatusCode::RANGE_NOT_SATISFIABLE, "InvalidRange"));
        }
        let last = last.min(object.len() - 1);
        let response = Response::builder()
            .status(StatusCode::PARTIAL_CONTENT)
            .header(
                CONTENT_RANGE,
                format!("bytes {first}-{last}/{}", object.len()),
            );
        Ok(response
            .body(object.slice(first..=last))
            .expect("the header is valid"))
    }
}

fn xml(root: &str, inner: String) -> Response<Bytes> {
    Response::new(
        format!(r#"<{root} xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{inner}</{root}>"#)
            .into(),
    )
}
