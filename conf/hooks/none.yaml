# No hooks. Choose some with 'hooks=[ema,plateau]', or add one with +hooks.mine._target_=pkg.Cls.
{}
