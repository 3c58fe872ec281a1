"""Notebook 03's closing model."""

import forge_lab as fl
from forge_lab.data import token_streams
from forge_lessons import infilling


def test_the_model_gains_from_the_suffix_in_both_orders_on_unseen_functions(tmp_path):
    lab = fl.Lab(preset="cpu", work_dir=tmp_path, device="cpu")
    shards = infilling.function_shards(lab.workspace)
    holes, train = infilling.signature_holes(shards, 20), token_streams(shards)[0]
    trained_on = shards.tokenizer.decode(train.read(0, len(train)).input_ids.tolist())
    assert len(holes) == 20 and not any(hole.middle in trained_on for hole in holes)

    job = lab.job(infilling.plan_functions(shards, lab))
    job.fit(model := job.model(), job.settings)
    rows = infilling.suffix_table(model, shards.tokenizer, holes).rows
    assert [row[:2] for row in rows[::3]] == [["PSM", "true"], ["SPM", "true"]]
    for _, suffix, loss, exact in rows:
        if suffix == "true":
            assert float(loss) < 0.5 and int(exact[:-1]) >= 50
        else:
            assert float(loss) > 1.2 and int(exact[:-1]) <= 5
