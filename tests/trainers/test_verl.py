def test_the_sft_trainer(check_on_two_ranks):
    check_on_two_ranks("verl_ranks")
