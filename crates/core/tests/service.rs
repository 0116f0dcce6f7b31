//! The service, over the real engine and a model that follows a script. Its tokens are bytes.

use std::path::Path;
use std::time::{Duration, Instant};

use verbatim_chat::{Chat, Format, Rules};
use verbatim_core::{Error, Finish, Generation, Input, Job, Profile, Reply, Result, Scope, Service, Settings, Shown};
use verbatim_engine::{Options, scripted};

const VOCABULARY: usize = 256;
const CONTEXT: usize = 1 << 15;
const END: u32 = b'$' as u32;

fn service(script: impl Fn(&[u32]) -> u32 + Send + Sync + 'static) -> Service {
    let text = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/text");
    let engine = scripted::start(VOCABULARY, &Options::for_cpu(CONTEXT), script);
    Service::new(engine, Profile::new(Chat::load(&text, None, VOCABULARY).unwrap(), CONTEXT, VOCABULARY)).unwrap()
}

/// Says `text` after a prompt that ends with a colon.
fn saying(text: &'static str) -> Service {
    service(move |history| {
        let said = history.iter().rev().position(|&token| token == u32::from(b':')).unwrap_or(0);
        text.as_bytes().get(said).map_or(END, |&byte| byte.into())
    })
}

fn endless() -> Service {
    service(|_| {
        std::thread::sleep(Duration::from_millis(2));
        b'x'.into()
    })
}

fn job(service: &Service, prompts: &[&str], settings: Settings) -> Job {
    let inputs = prompts.iter().map(|&text| Input::Text(text.to_owned())).collect();
    service.profile().text_job(inputs, true, false, Rules::default(), settings).unwrap()
}

fn start(service: &Service, job: Job) -> Result<Generation> {
    service.admit_blocking()?.submit(job)?.start_blocking()
}

fn complete(service: &Service, job: Job) -> Result<Reply> {
    start(service, job)?.finish_blocking()
}

fn wait_until(holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(20), "it never came about");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn scopes_share_no_cached_tokens() {
    let service = saying("ok");
    let cached = |key: Option<&str>, salt: Option<&str>| {
        let mut job = job(&service, &["My PIN is 7351:"], Settings::default());
        job.scope = Scope::new(key.map(str::as_bytes), salt);
        complete(&service, job).unwrap().cached_tokens
    };
    let scopes = [(Some("a"), None), (Some("b"), None), (Some("a"), Some("salt")), (None, Some("salt")), (None, None)];
    assert_eq!(scopes.map(|(key, salt)| cached(key, salt)), [0; 5]);
    assert_eq!(scopes.map(|(key, salt)| cached(key, salt)), [14; 5]);
}

#[test]
fn offsets_point_into_the_text_however_it_is_streamed() {
    for (text, stop, offsets) in [
        ("a鱻b", "never", &[0, 1, 1, 1, 2, 3][..]),
        ("ab END", " END", &[0, 1, 2, 2, 2, 2]),
        ("a ENd", " END", &[0, 1, 2, 3, 4, 5]),
    ] {
        let service = saying(text);
        let mut job =
            job(&service, &[":"], Settings { stop: vec![stop.into()], no_drafts: true, ..Settings::default() });
        job.shown.logprobs = true;
        let (mut generation, mut streamed) = (start(&service, job).unwrap(), Vec::new());
        while !generation.is_done() {
            let update = generation.next_blocking().unwrap();
            streamed.extend_from_slice(&generation.reply().choices[0].offsets[update.tokens]);
        }
        assert_eq!([&streamed, &generation.reply().choices[0].offsets], [offsets; 2], "{text}");
    }
}

#[test]
fn a_stop_string_ends_its_choice_while_the_caller_reads_nothing() {
    let service = endless();
    let settings = Settings { stop: vec!["xxx".into()], no_drafts: true, ..Settings::default() };
    let generation = start(&service, job(&service, &[":"], settings)).unwrap();
    wait_until(|| service.engine().statistics().finished == 1);
    assert_eq!(generation.finish_blocking().unwrap().choices[0].tokens.len(), 3);
}

#[test]
fn a_bad_prompt_of_a_list_is_named() {
    let service = saying("");
    let refusal = |inputs: Vec<Input>| {
        service.profile().text_job(inputs, true, false, Rules::default(), Settings::default()).unwrap_err()
    };
    let third = |bad: Input| refusal(vec![Input::Tokens(vec![1]), Input::Text("a".into()), bad]);
    assert_eq!(third(Input::Tokens(vec![256])).field(), Some("prompt[2]"));
    assert_eq!(third(Input::Text(String::new())).field(), Some("prompt[2]"));
    let too_long = third(Input::Tokens(vec![1; CONTEXT]));
    assert_eq!(too_long, Error::TooLong { prompt: CONTEXT, context: CONTEXT, index: Some(2) });
    assert!(too_long.to_string().contains("prompt[2] has 32768 tokens"), "{too_long}");
    assert_eq!(refusal(vec![Input::Tokens(vec![256])]).field(), Some("prompt"));
    let too_many = refusal(vec![Input::Tokens(vec![1]); 1025]);
    assert_eq!(too_many.to_string(), "prompt: lists 1025 prompts, and may list 1 to 1024");
}

fn with_top_logprobs(service: &Service, choices: usize, max_tokens: Option<usize>) -> Job {
    let settings = Settings { choices: Some(choices), max_tokens, top_logprobs: 20, ..Settings::default() };
    job(service, &[":"], settings)
}

#[test]
fn a_reply_past_the_size_limit_is_refused_before_any_step() {
    let service = saying("");
    let error = start(&service, with_top_logprobs(&service, 1024, Some(1000))).err().unwrap();
    assert_eq!(error.field(), Some("max_tokens"));
    assert!(error.to_string().contains("at most 251 tokens"), "{error}");

    let settings = Settings { choices: Some(1024), max_tokens: Some(0), score_prompt: true, ..Settings::default() };
    let echoed = service.profile().text_job(vec![Input::Tokens(vec![1; 8000])], true, true, Rules::default(), settings);
    let mut echoed = echoed.unwrap();
    echoed.shown = Shown { logprobs: true, prompt_ids: false };
    assert_eq!(start(&service, echoed).err().unwrap().field(), Some("echo"));
    assert_eq!(service.engine().statistics().steps, 0);
    complete(&service, with_top_logprobs(&service, 1024, Some(251))).unwrap();
}

#[test]
fn a_reply_with_no_token_limit_ends_at_the_size_limit() {
    let service = service(|_| b'x'.into());
    let mut generation = start(&service, with_top_logprobs(&service, 1024, None)).unwrap();
    let update = std::iter::repeat_with(|| generation.next_blocking().unwrap()).find(|update| update.finished).unwrap();
    let choice = &generation.reply().choices[update.choice];
    assert_eq!((choice.tokens.len(), choice.finish), (251, Some(Finish::Limit)));
}

#[test]
fn large_replies_share_a_limit_that_small_ones_are_outside() {
    let service = endless();
    let large = || start(&service, with_top_logprobs(&service, 8, Some(20_000)));
    let first = large().unwrap();
    assert!(matches!(large(), Err(Error::Busy(_))));
    start(&service, job(&service, &[":"], Settings::default())).unwrap();

    let still_being_written = first.reservation();
    drop(first);
    assert!(matches!(large(), Err(Error::Busy(_))));
    drop(still_being_written);
    large().unwrap();
}

#[test]
fn an_abandoned_grammar_never_reaches_the_engine() {
    let service = saying("a");
    let bound = |last: &str| {
        let mut job = job(&service, &[":"], Settings::default());
        let choices = (0..4000).map(|index| format!("choice {index}")).chain([last.to_owned()]);
        job.rules.format = Some(Format::Choice(choices.collect()));
        job
    };
    // Of these, only those that a thread has begun are compiled, and they are dropped at the latest then.
    for job in (0..32).map(|_| bound("b")).collect::<Vec<_>>() {
        drop(service.admit_blocking().unwrap().submit(job).unwrap());
    }
    assert_eq!(complete(&service, bound("a")).unwrap().choices[0].message.text, "a");
    assert!(service.engine().statistics().finished < 16, "{:?}", service.engine().statistics());
}

#[test]
fn each_failure_has_the_kind_of_its_cause() {
    let service = endless();
    let mut too_costly = job(&service, &[":"], Settings::default());
    too_costly.rules.format = Some(Format::Regex("x{1000000}".into()));
    assert_eq!(complete(&service, too_costly).unwrap_err().field(), Some("response_format"));

    let generation = start(&service, job(&service, &[":"], Settings::default())).unwrap();
    service.engine().shutdown(Duration::ZERO);
    assert!(matches!(generation.finish_blocking(), Err(Error::Unavailable(_))));

    let faulty = self::service(|_| scripted::NON_FINITE);
    assert!(matches!(complete(&faulty, job(&faulty, &[":"], Settings::default())), Err(Error::Failed(_))));
}
