import warnings

from bundle_trainer.errors import quiet_libraries


def shown(category):
    with warnings.catch_warnings(record=True) as caught, quiet_libraries():
        warnings.warn("A library will change.", category, stacklevel=1)
    return [each.category for each in caught]


def test_the_suite_sees_a_new_deprecation_even_where_bt_keeps_libraries_quiet(pytestconfig):
    assert not pytestconfig.option.disable_warnings
    assert shown(FutureWarning) == [FutureWarning]
    assert shown(DeprecationWarning) == [DeprecationWarning]


def test_a_user_is_spared_it():
    with warnings.catch_warnings():
        warnings.resetwarnings()
        assert shown(FutureWarning) == []
