AWSTemplateFormatVersion: "2010-09-09"
Description: dujour's bucket, the repository of its trainer image, and a role for each of its parts.

Parameters:
  HostService:
    Description: The principal that runs Airflow and the API, and that assumes their roles.
    Type: String
    Default: ec2.amazonaws.com
    AllowedValues: [ec2.amazonaws.com, ecs-tasks.amazonaws.com]

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: { SSEAlgorithm: AES256 }
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      VersioningConfiguration: { Status: Enabled }
      LifecycleConfiguration:
        Rules:
          - Status: Enabled
            AbortIncompleteMultipartUpload: { DaysAfterInitiation: 1 }
            NoncurrentVersionExpiration: { NoncurrentDays: 7 }
            ExpiredObjectDeleteMarker: true

  BucketPolicy:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition:
              Bool: { aws:SecureTransport: "false" }

  Repository:
    Type: AWS::ECR::Repository
    Properties:
      ImageTagMutability: IMMUTABLE
      ImageScanningConfiguration: { ScanOnPush: true }

  TrainingRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: sagemaker.amazonaws.com }
            Action: sts:AssumeRole
      Policies:
        - PolicyName: training
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:ListBucket
                Resource: !GetAtt Bucket.Arn
              - Effect: Allow
                Action: s3:GetObject
                Resource:
                  - !Sub ${Bucket.Arn}/workspace/store/runs/*
                  - !Sub ${Bucket.Arn}/workspace/store/sagemaker/*
              - Effect: Allow
                Action: [s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
                Resource:
                  - !Sub ${Bucket.Arn}/workspace/store/sagemaker/*/checkpoints/*
                  - !Sub ${Bucket.Arn}/workspace/store/sagemaker/*/output/*
              - Effect: Allow
                Action: ecr:GetAuthorizationToken
                Resource: "*" # this action does not support resource-level permissions
              - Effect: Allow
                Action: [ecr:BatchCheckLayerAvailability, ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
                Resource: !GetAtt Repository.Arn
              - Effect: Allow
                Action: cloudwatch:PutMetricData
                Resource: "*" # this action does not support resource-level permissions
              - Effect: Allow
                Action: [logs:CreateLogGroup, logs:CreateLogStream, logs:DescribeLogStreams, logs:PutLogEvents]
                Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/TrainingJobs:*

  PipelineRole:
    Type: AWS::IAM::Role
    Properties:
      Description: For Airflow's workers, Spark's executors and operators.
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: !Ref HostService }
            Action: sts:AssumeRole
      Policies:
        - PolicyName: pipeline
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:ListBucket
                Resource: !GetAtt Bucket.Arn
              - Effect: Allow
                Action: s3:GetObject
                Resource: !Sub ${Bucket.Arn}/input/*
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
                Resource: !Sub ${Bucket.Arn}/workspace/*
              - Effect: Allow
                Action: [sagemaker:CreateTrainingJob, sagemaker:DescribeTrainingJob, sagemaker:StopTrainingJob]
                Resource: !Sub arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:training-job/dujour-*
              - Effect: Allow
                Action: iam:PassRole
                Resource: !GetAtt TrainingRole.Arn
                Condition:
                  StringEquals: { iam:PassedToService: sagemaker.amazonaws.com }
              - Effect: Allow
                Action: [logs:DescribeLogStreams, logs:GetLogEvents]
                Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/TrainingJobs:*
              - Sid: Doctor
                Effect: Allow
                Action: [ecr:DescribeImages, iam:GetRole]
                Resource: [!GetAtt Repository.Arn, !GetAtt TrainingRole.Arn]

  ApiRole:
    Type: AWS::IAM::Role
    Properties:
      Description: For the API. It cannot read events, or change a release or a key.
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: !Ref HostService }
            Action: sts:AssumeRole
      Policies:
        - PolicyName: api
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:ListBucket
                Resource: !GetAtt Bucket.Arn
              - Effect: Allow
                Action: s3:GetObject
                Resource:
                  - !Sub ${Bucket.Arn}/workspace/feature_repo/*
                  - !Sub ${Bucket.Arn}/workspace/store/checks.json
                  - !Sub ${Bucket.Arn}/workspace/store/forgotten.json
                  - !Sub ${Bucket.Arn}/workspace/store/keys.json
                  - !Sub ${Bucket.Arn}/workspace/store/log-head.json
                  - !Sub ${Bucket.Arn}/workspace/store/logs/*/manifest.json
                  - !Sub ${Bucket.Arn}/workspace/store/logs/*/places*.parquet
                  - !Sub ${Bucket.Arn}/workspace/store/logs/*/quarantine.parquet
                  - !Sub ${Bucket.Arn}/workspace/store/logs/*/users*.parquet
                  - !Sub ${Bucket.Arn}/workspace/store/monitoring/*
                  - !Sub ${Bucket.Arn}/workspace/store/releases/*
                  - !Sub ${Bucket.Arn}/workspace/store/replicas/*
                  - !Sub ${Bucket.Arn}/workspace/store/steps/*
              - Sid: EmptyListCounts
                Effect: Allow
                Action: s3:PutObject
                Resource: !Sub ${Bucket.Arn}/workspace/store/monitoring/empty-lists.json
              - Sid: AutomaticRollback
                Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
                Resource:
                  - !Sub ${Bucket.Arn}/workspace/feature_repo/.online.json.lock
                  - !Sub ${Bucket.Arn}/workspace/feature_repo/online.json
                  - !Sub ${Bucket.Arn}/workspace/feature_repo/offline/*_vectors/*
                  - !Sub ${Bucket.Arn}/workspace/store/.*.lock
                  - !Sub ${Bucket.Arn}/workspace/store/experiments/*
                  - !Sub ${Bucket.Arn}/workspace/store/replicas/state.json
                  - !Sub ${Bucket.Arn}/workspace/store/state.json
                  - !Sub ${Bucket.Arn}/workspace/store/webhook.json

  PipelineProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref PipelineRole]

  ApiProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref ApiRole]

Outputs:
  StorageUrl:
    Description: For `storage.url`.
    Value: !Sub s3://${Bucket}/workspace
  InputUrl:
    Description: The S3 prefix for your log files.
    Value: !Sub s3://${Bucket}/input
  ImageRepository:
    Description: With a tag, for `sagemaker.image`.
    Value: !GetAtt Repository.RepositoryUri
  TrainingRole:
    Description: For `sagemaker.role`.
    Value: !GetAtt TrainingRole.Arn
  PipelineProfile:
    Value: !Ref PipelineProfile
  ApiProfile:
    Value: !Ref ApiProfile
