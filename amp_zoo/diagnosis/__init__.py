"""Find out why half precision fails on a model, and what cures it.

Glossary:
    pass        one call of `loss_fn` with its backward pass, or one run of a recording
    reference   the pass in fp32, which all others are compared with
    noise floor the error of an fp32 pass whose weights are as inexact as in half; all AMP has it
    near tie    a choice (a maximum, a comparison, a ReLU) that any tiny change could flip
    follow      to take the reference's side of near ties, and its random numbers
    plain pass  a half pass as the user runs it: nothing is intercepted or followed
    trial       a half pass under some setup, compared with the reference
    symptom     what is wrong with a trial: an exception, a NaN, or too large an error
    site        one op at one place in one module; a loop makes many calls at one site
    widen       to compute a half op in fp32 and pass that result on, with no dtype changed
    damage      a site at which half does harm
    cause       one damage, with its repeats further downstream; the report calls it a finding
    sibling     a module with the same class and role in another of the repeated blocks

The modules, in the order to read them:
    diagnose, report, finding   the public function and its result
    investigation               the steps of a diagnosis
    subject                     runs one pass. There are two kinds:
        model_subject           calls a model; with loss_function, own_autocast and snapshot
        playback, tape_memory   runs the ops that `amp_zoo.probe` has recorded
        under_autocast          rewrites an fp32 recording as autocast would have left it
    trace, budget               record a pass's ops, and count the passes
    outputs, ranges, survey     record its values
    screening                   spares a recorded pass the diagnosis, if its twins agree with it
    measure, noise              the reference, and what counts as a symptom
    choices, compact            near ties
    trials, widening            half passes, and their loss scale
    locate, suspects, values    from a symptom to a damage
    search, cure, siblings      all causes, and an fp32 set for them
    advice, wording             the notes and the cures
    half_weights                models whose trained weights are half
"""
