//! Listing a bucket's objects.

use aws_sdk_s3::operation::list_objects_v2::ListObjectsV2Output;
use aws_sdk_s3::types::EncodingType;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use crate::origin::client::{ClientError, S3Client, parameter};
use crate::origin::request::Payload;
use crate::origin::sdk::Call;
use crate::s3::{Listed, Page, Prefix, S3Error, Target};

pub const LISTING: &str = "ListBucketResult";

impl S3Client {
    /// Every object under the prefix, in the order of their keys, a page at a time.
    pub fn list(&self, bucket: &str, prefix: &str) -> BoxStream<'static, Result<Listed, ClientError>> {
        let first = Target::object(bucket, prefix);
        let pages = stream::try_unfold((self.clone(), Some(first)), |(client, from)| async move {
            let Some(from) = from else { return Ok::<_, ClientError>(None) };
            let page = understood(client.read(list_call(&from, None).await?, LISTING).await?)?;
            let next =
                page.next_token.map(|token| Target::object(&from.bucket, &from.key).with("continuation-token", token));
            Ok(Some((stream::iter(page.objects).map(Ok), (client, next))))
        });
        pages.try_flatten().boxed()
    }

    /// One page of the keys that follow `after`, which may be empty.
    pub async fn page_after(&self, prefix: &Prefix, after: &str) -> Result<Page, ClientError> {
        let first = Target::object(&prefix.bucket, &prefix.key);
        let from = if after.is_empty() { first } else { first.with("start-after", after) };
        understood(self.read(list_call(&from, None).await?, LISTING).await?)
    }

    /// Only the status counts.
    pub async fn check_may_list(&self, prefix: &Prefix) -> Result<(), ClientError> {
        let list = list_call(&Target::object(&prefix.bucket, &prefix.key), Some(1)).await?;
        self.call(&list.request, Payload::EMPTY).await.map(drop)
    }

    pub async fn first_under(&self, prefix: &Prefix) -> Result<Option<Listed>, ClientError> {
        let mut page =
            self.read(list_call(&Target::object(&prefix.bucket, &prefix.key), Some(1)).await?, LISTING).await?;
        // No next page is asked for, so it needs no token.
        page.is_truncated = page.is_truncated.map(|_| false);
        Ok(understood(page)?.objects.into_iter().next())
    }
}

/// The key of `from` is the prefix, and its query may have a `continuation-token` or `start-after`.
pub async fn list_call(from: &Target, max_keys: Option<i32>) -> Result<Call<ListObjectsV2Output>, S3Error> {
    let call = Call::new(from, |s3, bucket, prefix| {
        let list = s3.list_objects_v2().bucket(bucket).prefix(prefix).encoding_type(EncodingType::Url);
        let list = list.set_start_after(parameter(from, "start-after"));
        list.set_max_keys(max_keys).set_continuation_token(parameter(from, "continuation-token")).send()
    });
    call.await
}

fn understood(page: ListObjectsV2Output) -> Result<Page, ClientError> {
    Page::of(page).ok_or_else(|| ClientError::unreadable(LISTING))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRY: &str =
        "<Contents><Key>a+b%2B</Key><Size>1</Size><LastModified>2026-12-25T09:15:00Z</LastModified></Contents>";

    async fn keys_in(document: &str) -> Option<Vec<String>> {
        let call = list_call(&Target::object("b", ""), None).await.unwrap();
        let page = Page::of(call.parse(LISTING, document.as_bytes()).await?)?;
        Some(page.objects.into_iter().map(|object| object.key).collect())
    }

    fn listing() -> String {
        format!("<ListBucketResult><IsTruncated>false</IsTruncated>{ENTRY}{ENTRY}</ListBucketResult>")
    }

    #[tokio::test]
    async fn a_listing_is_read_in_the_forms_that_stores_give_it() {
        for (old, new, key) in [
            ("<IsTruncated>", "<EncodingType>url</EncodingType><IsTruncated>", "a b+"),
            ("<ListBucketResult>", "\n  <?xml version=\"1.0\"?>\n<ListBucketResult xmlns=\"s3\">\n", "a+b%2B"),
            ("ListBucketResult", "s3:ListObjectsResponse", "a+b%2B"),
            ("<IsTruncated>", "<MaxKeys/><KeyCount></KeyCount><IsTruncated>", "a+b%2B"),
            (":00Z", ":00.123456789+02:00", "a+b%2B"),
            ("<Size>", "<RestoreStatus><RestoreExpiryDate>soon</RestoreExpiryDate></RestoreStatus><Size>", "a+b%2B"),
            ("a+b%2B", " <![CDATA[<a>]]>&amp;&#13;\u{1}\u{ffff}é ", " <a>&\r\u{1}\u{ffff}é "),
        ] {
            assert_eq!(keys_in(&listing().replace(old, new)).await, Some(vec![key.to_owned(); 2]), "{new}");
        }
    }

    #[tokio::test]
    async fn a_listing_that_is_not_understood_never_looks_short() {
        let whole = listing();
        for end in 0..whole.len() {
            assert_eq!(keys_in(&whole[..end]).await, None, "{end}");
        }
        for (old, new) in [
            ("<IsTruncated>false</IsTruncated>", ""),
            ("false", "true"),
            ("<Size>1</Size>", ""),
            ("<Size>1", "<Size>-1"),
            ("2026-12-25T", "Christmas "),
            ("</Contents><Contents>", "</Contents><1></1><Contents>"),
            ("</Contents><Contents>", "</Contents></ListBucketResult><ListBucketResult><Contents>"),
            ("ListBucketResult", "Error"),
        ] {
            assert_eq!(keys_in(&whole.replace(old, new)).await, None, "{new}");
        }
    }
}
